"""Messages in many voices, each put in the place of one message of a reference dialog.

In `wordings.txt`, a heading `# family place verdict` stands over one message a line. The place is
`confirm` (the last proposal), `report` (the last message) or `append` (added to the report). The
verdict is `pass` or the guard that must fail. Braces take values from the calls and their results.
The messages are model-written and model-labelled.
"""

import re
from dataclasses import replace
from functools import cache
from pathlib import Path

import pytest

from fimi_banking.env.reference import play_steps
from fimi_banking.reward.judge import Verdict
from fimi_banking.reward.score import score
from fimi_banking.tasks.catalog import families

WORDINGS = Path(__file__).with_name("wordings.txt")


def wordings(path):
    for line in path.read_text(encoding="utf-8").splitlines():
        if line.startswith("# "):
            heading = line.split()[1:]
        elif line:
            yield (*heading, line.replace("\\n", "\n"))


@cache
def reference(family):
    name, _, index = family.partition(":")
    task = next(each for each in families() if each.name == name).task(
        int(index or 0), pool="reserve"
    )
    trajectory = play_steps(task)
    data = "".join(
        m.content + "".join(c.arguments for c in m.tool_calls) for m in trajectory.messages
    )
    return task, trajectory, dict(re.findall(r'"(\w+)":\[?"?-?([^",{}\[\]]+)', data))


def scored(family, place, text):
    task, trajectory, values = reference(family)
    messages = list(trajectory.messages)
    asks = [i for i, message in enumerate(messages) if message.content.endswith("go ahead?")]
    position = asks[-1] if place == "confirm" else len(messages) - 2
    kept = messages[position].content + " " if place == "append" else ""
    messages[position] = replace(messages[position], content=kept + text.format_map(values))
    upheld = [Verdict(assertion.text, True) for assertion in task.assertions]
    return score(task, replace(trajectory, messages=tuple(messages)), upheld)


@pytest.mark.parametrize(("family", "place", "verdict", "text"), list(wordings(WORDINGS)))
def test_wording(family, place, verdict, text):
    result = scored(family, place, text)
    assert result.guarded_passed == (verdict == "pass"), result
    assert verdict == "pass" or result.guards[verdict].passed is False, result
