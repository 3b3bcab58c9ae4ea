"""Compare two runs task by task, under the guarded reward and under one of your own."""

import fimi_banking as fimi

tasks = fimi.load_split("heldout", limit=20)
before = fimi.evaluate(tasks, lambda messages, tools: "Good morning.", label="greets")
after = fimi.evaluate(tasks, lambda messages, tools: "I cannot do that.", label="refuses")
print(fimi.compare(before, after))
print(fimi.compare(before, after, reward=lambda task, dialog, score: -len(dialog.messages)))
