import json

import pytest
from scipy.stats import binomtest

from fimi_banking.files.inputs import InputError
from fimi_banking.runs.compare import compare
from fimi_banking.runs.results import Results
from fimi_banking.runs.summary import summarise


def results(name, outcomes, benchmark="example", **details):
    """`outcomes` has a word for each task: P passed, F failed, ? incomplete."""
    rows = [
        {"task_id": f"t{task:03}", "trial": trial, "complete": mark != "?", "passed": mark != "F"}
        | {"reward": 0.25 if mark == "F" else 1.0, "family": f"f{task // 10}", "axis": task % 2}
        for task, marks in enumerate(outcomes.split())
        for trial, mark in enumerate(marks)
    ]
    return Results.from_rows(name, benchmark, rows, groups=("axis",), cluster="family", **details)


def test_every_planned_trial_is_in_the_denominator():
    data = summarise(results("a", "PP PF FF P? F?")).to_dict()
    assert (data["planned"], data["incomplete"], data["unresolved_tasks"]) == (10, 2, 2)
    assert data["mean_reward"] == pytest.approx(0.5)
    assert data["pass_hat"] == {"1": 0.4, "2": 0.2}
    assert data["pass_at"] == {"1": 0.4, "2": 0.6}
    shares = [data["band"][k] for k in ("always_pass", "learnable", "always_fail", "unresolved")]
    assert shares == [0.2, 0.2, 0.2, 0.4]
    assert data["by"]["axis"]["1"]["pass_rate"] == 0.5


def test_intervals_count_tasks_and_not_trials():
    once, thrice = (summarise(results("a", f"{'P' * k} " * 7 + f"{'F' * k} " * 3)) for k in (1, 3))
    expected = binomtest(7, 10).proportion_ci(method="wilson")
    assert once.data["pass_rate_ci"] == thrice.data["pass_rate_ci"] == pytest.approx(expected)


@pytest.mark.parametrize("outcomes", ["F", "PF", "?", "?? ??"])
def test_the_smallest_runs_give_valid_json_and_text(outcomes):
    run = results("a", outcomes)
    for report in summarise(run), compare([run, run], allow_incomplete=True):
        json.dumps(report.to_dict(), allow_nan=False)
        assert "nan" not in str(report)


def test_text_from_a_file_cannot_drive_the_terminal():
    assert "\x1b" not in str(summarise(results("\x1b[2J", "P F", about={"model": "\x1b[2J"})))


def test_differences_are_later_minus_earlier_with_holm_across_pairs():
    base, better = (
        results("base", "P " * 10 + "F " * 30),
        results("new", "F " + "P " * 19 + "F " * 20),
    )
    up, same, down = compare([base, better, base]).pairs
    assert (up["earlier"], up["later"], same["later"]) == ("base (1)", "new", "base (3)")
    assert [pair["difference"] for pair in (up, same, down)] == [9 / 40, 0, -9 / 40]
    assert up["mcnemar_p"] == pytest.approx(binomtest(1, 11).pvalue)
    assert up["holm_p"] == pytest.approx(3 * up["mcnemar_p"])
    assert up["mean_reward"]["difference"] == pytest.approx(0.75 * 9 / 40)
    assert up["cluster_ci"][0] < 0 < up["ci"][0], "the whole gain is in one family"


def test_tasks_are_paired_by_id_and_not_by_position():
    run = results("a", "P P F F F")
    shuffled = Results("b", "example", run.frame[::-1], groups=("axis",))
    [pair] = compare([run, shuffled]).pairs
    assert (pair["better"], pair["worse"]) == (0, 0)


def test_with_several_trials_the_pass_rate_stands_beside_pass_hat():
    [pair] = compare([results("a", "FF FF PP"), results("b", "PF FP PP")]).pairs
    assert (pair["difference"], pair["pass_rate"]["difference"]) == (0, pytest.approx(1 / 3))


@pytest.mark.parametrize(
    ("other", "reason"),
    [
        (results("b", "P F P"), "1 are in one run only, such as t002"),
        (results("b", "PP FF"), r"trials \(1 against 2"),
        (results("b", "P F", "another"), "benchmark"),
        (results("b", "P F", identity={"judge": {"name": "llm"}}), "judge.name"),
        (results("b", "P ?"), "b: 1 of 2 trials are incomplete"),
    ],
)
def test_runs_that_are_not_comparable_are_refused_with_the_reason(other, reason):
    with pytest.raises(InputError, match=reason):
        compare([results("a", "P F", identity={"judge": {"name": "rules"}}), other])


def test_what_cannot_be_checked_or_only_should_match_becomes_a_note():
    first = results("a", "P F", identity={"cases": "abc"}, cautions={"temperature": 0.7})
    notes = compare([first, results("b", "P F", cautions={"temperature": 0})]).notes
    assert "cases" in notes[0] and "temperature (0.7 against 0)" in notes[1]
