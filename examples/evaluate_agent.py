"""Evaluate a Python agent on 20 held-out tasks."""

import fimi_banking as fimi


def reply(messages, tools):
    """Your assistant goes here: chat-completions dicts in, one message out. It may be async."""
    return {"role": "assistant", "content": "I cannot help with that: our policy forbids it."}


if __name__ == "__main__":
    run = fimi.evaluate(fimi.load_split("heldout", limit=20), reply)
    print(run, fimi.report(run), sep="\n")
