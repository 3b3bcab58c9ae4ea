"""A change of code never goes unrecorded. Each edit is made in a copy of the package."""

import json
import os
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from support.assistants import Follower

import fimi_banking
from fimi_banking.bank.setup import default_setup
from fimi_banking.bank.state import State
from fimi_banking.bank.toolbox import tool
from fimi_banking.corpus.splits import load_split
from fimi_banking.files.inputs import InputError
from fimi_banking.runs.compare import compare
from fimi_banking.runs.evaluate import evaluate
from fimi_banking.runs.packing import pack
from fimi_banking.runs.records import Run

V1 = Path(__file__).parents[1] / "data" / "v1"
AFTER_THE_EDIT = """
import json, sys
from support.assistants import Follower
from fimi_banking.runs.compare import compare
from fimi_banking.runs.evaluate import evaluate
from fimi_banking.runs.records import Run
from fimi_banking.runs.scoring import task_of
from fimi_banking.runs.summary import summarise

whole = Run.load("whole")
tasks, refusal = [task_of(trial) for trial in whole.trials()], ""
try:
    evaluate(tasks, Follower(tasks).model(), "half")
except ValueError as error:
    refusal = str(error)
old, new = whole.results(), evaluate(tasks, Follower(tasks).model(), "new").results()
notes = compare([old, new], allow_incomplete=True).notes
json.dump([refusal, " ".join(notes), summarise(old).to_dict(), str(summarise(old))], sys.stdout)
"""


@pytest.fixture(scope="module")
def tasks():
    served = load_split("validation", families="block_card", limit=2)
    refused = [task for task in load_split("validation") if task.outcome == "refuse"]
    return [*served, *[task for task in refused if task.assertions[0].rule == "refuses"][:2]]


@pytest.fixture
def whole(tasks, tmp_path):
    return evaluate(tasks, Follower(tasks).model(), tmp_path / "whole")


@pytest.fixture
def edited(whole, tmp_path):
    """After an edit: the refusal to resume, a comparison's notes and the old run's report."""
    half = shutil.copytree(whole.folder, tmp_path / "half")
    (half / "figures.json").unlink()
    log = half / "trajectories.jsonl"
    log.write_bytes(log.read_bytes().splitlines(keepends=True)[0])
    package = shutil.copytree(Path(fimi_banking.__file__).parent, tmp_path / "fimi_banking")

    def after(name, old, new):
        text = (package / name).read_text(encoding="utf-8")
        assert old in text
        changed = text.replace(old, new) if old else text + new
        (package / name).write_text(changed, encoding="utf-8")
        paths = os.pathsep.join([str(tmp_path), str(Path(__file__).parents[1])])
        command, env = [sys.executable, "-c", AFTER_THE_EDIT], os.environ | {"PYTHONPATH": paths}
        return json.loads(subprocess.check_output(command, cwd=tmp_path, env=env))

    return after


def test_a_comment_changes_nothing(edited):
    refusal, notes, report, _ = edited("bank/tools/cards.py", "", "# A remark.\n")
    assert (refusal, notes, report["notes"], report["stored"]["differs"]) == ("", "", [], False)


def test_other_phrases_of_the_customer_refuse_a_resume_and_earn_a_note(edited):
    refusal, notes, _, _ = edited("env/scripted.py", "Yes", "Yes indeed")
    assert "other code" in refusal and "customer.version" in refusal
    assert "version.customer" in notes


def test_another_reading_of_refusals_shows_both_figures_and_their_scorers(edited):
    deaf = "\nrule_verdicts = lambda task, _: [Verdict(a.text, False) for a in task.assertions]\n"
    refusal, _, report, text = edited("reward/judge.py", "", deaf)
    then, now = report["stored"], report
    assert [each["scoring"]["paper"]["pass_rate"] for each in (then, now)] == [1, 0.5]
    assert "paper pass rate 100.0% then, 50.0% now" in text and "judge 0 to 2" in text
    assert f"judge ({then['scorer']['judge']} to {now['scorer']['judge']})" in text
    assert "As first scored" in text and "judge.version" in refusal


@pytest.mark.parametrize(
    "edit",
    [
        ("data/rules.json", '"value": 436,', '"value": 437,'),
        ("bank/tools/cards.py", "is permanent.", "is for good."),
        ("data/kb/ppf.md", "", "\nAsk at any branch.\n"),
    ],
    ids=["a rule", "a result's text", "a document"],
)
def test_a_change_in_the_bank_is_in_its_fingerprint(edited, edit):
    refusal, notes, report, text = edited(*edit)
    assert "other code" in refusal and "bank.fingerprint" in refusal
    assert "version.bank" in notes and "The bank differs" in text
    assert report["scorer"]["bank"] != report["stored"]["scorer"]["bank"]


def test_a_renamed_argument_leaves_trials_unscored(edited):
    _, _, report, text = edited("bank/tools/cards.py", "reason", "cause")
    assert (report["incomplete"], report["pass_rate"]) == (2, 0.5)
    assert "rejects the gold step block_card" in text and "Trials left unscored" in text


def test_the_code_of_ones_own_tool_is_in_the_fingerprint():
    def fingerprint(function):
        toolbox = default_setup().toolbox.with_tools(tool()(function))
        return replace(default_setup(), toolbox=toolbox).fingerprint().split("+")

    def locker_rent(state: State):
        return "₹2,000"

    before = fingerprint(locker_rent)

    def locker_rent(state: State):
        return "₹3,000"

    after = fingerprint(locker_rent)
    assert before[0] == after[0] and before[1] != after[1]


def test_a_packed_run_keeps_its_figures(whole, tmp_path):
    for _ in range(2):
        packed = pack(whole, tmp_path / "packed")
    assert packed.results().stored == whole.results().stored is not None


@pytest.mark.parametrize("text", ["[]", '{"version": 1}', '{"version": 2}', "{"])
def test_damaged_figures_are_named(whole, text):
    (whole.folder / "figures.json").write_text(text)
    with pytest.raises(InputError, match=r"figures\.json"):
        whole.results()


def test_a_released_run_is_read_and_compared_but_not_continued(tmp_path):
    tasks = load_split("validation", limit=6)
    old = shutil.copytree(V1, tmp_path / "v1")

    def play(folder):
        return evaluate(tasks, Follower(tasks, slips=9).model(), folder, trials=2)

    with pytest.raises(InputError, match="other code"):
        play(old / "unfinished")
    assert Run.load(old / "unfinished").incomplete() == 7
    results = play(old / "bank").results()
    assert results.stored is None and "predates" in results.notes[0]
    notes = " ".join(compare([results, play(tmp_path / "new").results()]).notes)
    assert "predates" in notes and "version.bank" in notes
