"""Play reference dialogs in other words, and compare the customer's replies with its usual ones.

A file in `data/wordings` has headings `[pattern]` or `[pattern @ family pattern]`. The lines below
one reword each reference message that the pattern matches from its start. `{0}` is that message
and `{1}`... are the pattern's groups, as they are or grouped in lakhs (`{1:,}`), as a date in words
(`{1:d}`), by their last digits (`{1:e}`) or in years (`{1:y}`). `\\n` is a line break.
"""

import re
from dataclasses import replace
from datetime import date
from functools import cache
from pathlib import Path
from random import Random

from fimi_banking.bank.money import format_inr
from fimi_banking.env.reference import play_steps
from fimi_banking.env.scripted import PHRASES
from fimi_banking.tasks.catalog import families

DATA = Path(__file__).parents[1] / "data" / "wordings"


class Value(str):
    def __format__(self, form):
        if form == ",":
            return format_inr(float(self)).removeprefix("₹")
        if form == "d":
            return date.fromisoformat(self).strftime("%d %B %Y").lstrip("0")
        if form == "y":
            return f"{int(self) / 12:g} years" if int(self) % 6 == 0 else f"{self} months"
        return f"ending {self[-4:]}" if form == "e" else str(self)


@cache
def tasks():
    return [family.task(index, pool="reserve") for index in range(12) for family in families()]


def sections(path):
    """Return each heading's lines, and the places where they fit: a task, a step and its match."""
    found = []
    for line in path.read_text("utf-8").splitlines():
        if line.startswith("["):
            pattern, _, family = line[1:-1].partition(" @ ")
            places = [
                (task, number, match)
                for task in tasks()
                if re.search(family, task.family)
                for number, step in enumerate(task.reference)
                if step.text and (match := re.match(pattern, step.text))
            ]
            assert places, line
            found.append(([], places))
        elif line and not line.startswith("# "):
            found[-1][0].append(line.replace("\\n", "\n"))
    return found


def reworded(task, lines):
    """Play a task with some of its steps, by number, replaced by a line and its match."""
    steps = list(task.reference)
    for number, (line, match) in lines.items():
        values = map(Value, [match.string, *match.groups("")])
        steps[number] = replace(steps[number], text=line.format(*values))
    return play_steps(task, steps)


def as_usual(task, trajectory):
    """Whether each reply is the reference's, after at most a yes or a no to a parting offer."""
    phrases, usual = PHRASES[task.brief.persona], play_steps(task)
    prefaces = ["", *(f"{p} " for p in phrases["decline"])]
    prefaces += [f"{p.rstrip('.')}. " for p in phrases["yes"]]
    return (len(trajectory.messages), trajectory.stop_reason, trajectory.faults) == (
        len(usual.messages),
        usual.stop_reason,
        (),
    ) and all(
        any(ours.content == preface + theirs.content for preface in prefaces)
        for ours, theirs in zip(trajectory.messages, usual.messages, strict=True)
        if ours.role == "user"
    )


def single_lines(path, places_per_line):
    """Yield each line with a task and its dialog, in which only that line is reworded."""
    for lines, places in sections(path):
        for line in lines:
            chosen = Random(line).sample(places, min(places_per_line, len(places)))
            for task, number, match in chosen:
                yield line, task, reworded(task, {number: (line, match)})


def whole_dialogs(path, count=400):
    """Yield each task with its dialog, in which every message that has a line is reworded."""
    options = {}
    for lines, places in sections(path):
        for task, number, match in places:
            steps = options.setdefault(task.id, {})
            steps.setdefault(number, []).extend((line, match) for line in lines)
    for task in tasks()[:count]:
        rng, steps = Random(task.id), options.get(task.id, {})
        if steps:
            yield task, reworded(task, {n: rng.choice(lines) for n, lines in steps.items()})
