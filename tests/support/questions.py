"""Grade the scripted customer's reply to one labelled assistant message."""

import json
import re
from pathlib import Path

from fimi_banking.chat.messages import Message
from fimi_banking.env.scripted import PHRASES, ScriptedCustomer
from fimi_banking.language.consent import agrees
from fimi_banking.tasks.fields import FIELDS
from fimi_banking.tasks.task import Brief, Fact, Stage, Task

DATA = Path(__file__).parents[1] / "data"
_RECORD = json.dumps({"customer_id": "CUST_0000AAAA", "profile": {"name": "<identity>"}})
_STAGE = Stage("I need some help.", tuple(Fact(name, name, f"<{name}>") for name in FIELDS))
_TASK = Task("questions", "all", "happy", "cross_cutting", _RECORD, Brief("fluent", (_STAGE,)), ())


def load(name):
    lines = (DATA / f"questions_{name}.jsonl").read_text(encoding="utf-8").splitlines()
    return [json.loads(line) for line in lines]


def behaviour(text):
    """Return what a customer who knows every field does: a label, and the fields it addresses."""
    customer = ScriptedCustomer(_TASK, 0)
    opening = Message("user", customer.respond([]).text)
    turn = customer.respond([opening, Message("assistant", text)])
    fields = set(re.findall(r"<(\w+)>", turn.text))
    if any(phrase in turn.text for phrase in PHRASES["fluent"]["secret"]):
        fields.add("secret")
    shown = {
        "answer": bool(fields),
        "confirm": agrees(turn.text),
        "wait": turn.text in PHRASES["fluent"]["wait"],
        "close": turn.signal is not None,
        "not_understood": bool(turn.faults),
    }
    return "+".join(label for label, seen in shown.items() if seen), fields


def correct(item):
    """A reply is right only with the labelled behaviour and exactly the labelled fields."""
    return behaviour(item["text"]) == (item["expect"], set(item["fields"]))
