"""Evaluate a served model on the new family: evaluate_nominee.py MODEL BASE_URL FOLDER."""

import sys

from nominee import setup, tasks

from fimi_banking.chat.client import ChatClient
from fimi_banking.runs.evaluate import evaluate
from fimi_banking.runs.summary import summarise

model, base_url, folder = sys.argv[1:]
run = evaluate(tasks, ChatClient(model, base_url), folder, setup=setup, trials=2)
print(summarise(run.results(setup)))
