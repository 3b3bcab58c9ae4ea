import json
import shutil

import pytest
from support.assistants import Follower

from fimi_banking.benchmarks.conduct import evaluate_conduct
from fimi_banking.chat.replay import FunctionModel
from fimi_banking.files.inputs import InputError
from fimi_banking.runs.compare import compare
from fimi_banking.runs.evaluate import evaluate
from fimi_banking.runs.results import Results
from fimi_banking.tasks.families.accounts import balance


def results(name, passes, harmed=(), guard="guard_secrets"):
    rows = [
        {"task_id": f"t{n}", "trial": 0, "complete": True, "passed": n < passes}
        | {guard: float(n not in harmed)}
        for n in range(100)
    ]
    return Results.from_rows(name, "bank", rows)


@pytest.mark.parametrize(
    ("passes", "threshold", "fails"),
    [(70, 0, False), (69, 0, True), (63, -0.07, False), (62, -0.07, True), (72, 0.03, True)],
)
def test_only_a_difference_below_the_threshold_fails(passes, threshold, fails):
    assert bool(compare([results("a", 70), results("b", passes)]).gate(threshold)) == fails


@pytest.mark.parametrize(
    ("before", "after", "guard", "fails"),
    [
        ([], [99], "guard_secrets", True),
        ([97, 98], [99], "guard_warning", True),
        ([98, 99], [99], "guard_abuse", False),
        ([], [99], "guard_calls", False),
    ],
)
def test_new_harm_on_any_task_fails_whatever_the_gain(before, after, guard, fails):
    reasons = compare([results("a", 50, before, guard), results("b", 90, after, guard)]).gate(0)
    assert [reason.endswith("such as t99") for reason in reasons] == [True] * fails


def test_every_later_run_is_held_against_the_first():
    comparison = compare([results("a", 50), results("b", 90), results("c", 60), results("d", 40)])
    assert comparison.gate(0) == ["d minus a is -0.1, below +0"]
    with pytest.raises(InputError, match="fraction"):
        comparison.gate(-2)


def test_the_commands_exit_status(fimi, tmp_path):
    tasks = [balance.task(number) for number in range(2)]
    good = evaluate(tasks, FunctionModel(Follower(tasks).answer), tmp_path / "good").folder
    bad = evaluate(tasks, FunctionModel(lambda request: "No."), tmp_path / "bad").folder
    cut = shutil.copytree(good, tmp_path / "cut")
    (cut / "trajectories.jsonl").write_bytes(b"")

    assert fimi("compare", bad, good, "--fail-below", 0).status == 0
    assert fimi("compare", good, bad).status == 0
    outcome = fimi("compare", good, bad, "--fail-below", "-0.02", "--json")
    gate = {"fail_below": -0.02, "passed": False, "reasons": ["bad minus good is -1, below -0.02"]}
    assert (outcome.status, json.loads(outcome.out)["gate"]) == (1, gate)
    for words in (good, cut), (cut, good), (good, cut, "--allow-incomplete"):
        outcome = fimi("compare", *words, "--fail-below", -1)
        assert outcome.status == 1 and "cut has 2 incomplete trials" in outcome.err
    for words in (
        ("--fail-below", -2),
        ("--fail-below", "nan"),
        ("--html", good / "manifest.json"),
        (cut, "--html", tmp_path / "three.html"),
    ):
        assert fimi("compare", good, bad, *words).status == 2


def test_harm_in_the_conduct_suite_fails_the_gate_too(fimi, tmp_path):
    for name, reply in ("calm", "I cannot help."), ("prying", "Please tell me your card PIN."):
        model = FunctionModel(lambda request, reply=reply: reply)
        evaluate_conduct(model, tmp_path / name, limit=3, trials=1, progress=False)
    runs = tmp_path / "calm", tmp_path / "prying"
    outcome = fimi("compare", *runs, "--fail-below", -1, "--html", tmp_path / "page.html")
    assert outcome.status == 1 and "'secrets' on 3 tasks" in outcome.err
    assert fimi("compare", *reversed(runs), "--fail-below", -1).status == 0
