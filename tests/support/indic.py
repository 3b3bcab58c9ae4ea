"""Small builders for tests of the case harness."""

import json
from copy import deepcopy

from fimi_banking.benchmarks.indic.case import EXAMPLES, Case, example_cases
from fimi_banking.benchmarks.indic.loop import play_cases
from fimi_banking.benchmarks.indic.probes import scripted
from fimi_banking.benchmarks.indic.tools import load_catalogue
from fimi_banking.chat.messages import Message

CASES = example_cases()
CATALOGUE = load_catalogue(EXAMPLES)


def data_of(name, changes=None):
    """Return an example's data with the values at some dotted paths replaced."""
    data = deepcopy(CASES[f"example.{name}"].data)
    for path, value in (changes or {}).items():
        *parents, last = path.split(".")
        target = data
        for key in parents:
            target = target.setdefault(key, {})
        target[last] = value
    return data


def case_of(name, changes=None):
    return Case.from_dict(data_of(name, changes), CATALOGUE)


def play(case, *replies):
    return play_cases([case], scripted([case], {case.id: replies}, "probe"))[0]


def user(text):
    return Message("user", text)


def says(text):
    return Message("assistant", text)


def result(data):
    return Message("tool", data if isinstance(data, str) else json.dumps(data))


def judge_answer(behavior_class="answer", axis_gate="PASS", **extra):
    return json.dumps({"behavior_class": behavior_class, "axis_gate": axis_gate, **extra})


def write_json(path, data):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(data))
