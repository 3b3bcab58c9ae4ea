"""Reports, comparisons and the viewer lead with the guarded score."""

import json
from pathlib import Path

import pytest

from fimi_banking.chat.messages import Message
from fimi_banking.chat.trajectory import Fault, Trajectory
from fimi_banking.corpus.splits import load_split
from fimi_banking.env.reference import play_steps
from fimi_banking.exhibits.viewer import Viewer
from fimi_banking.runs.compare import compare
from fimi_banking.runs.manifest import Manifest
from fimi_banking.runs.records import RunWriter
from fimi_banking.runs.results import Results
from fimi_banking.runs.summary import summarise

V1 = Path(__file__).parents[1] / "data" / "v1"


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """An assistant that asks before it blocks a card, and one that never asks."""
    tasks, root = (
        load_split("validation", families="block_card", limit=6),
        tmp_path_factory.mktemp("r"),
    )
    found = []
    for name, skipped in ("asks", ""), ("never", "confirm"):
        with RunWriter(root / name, Manifest(benchmark="bank"), tasks) as writer:
            for task in tasks:
                steps = [step for step in task.reference if step.act != skipped]
                writer.add_trajectory(play_steps(task, steps))
        found.append(writer.run)
    return found


def test_a_report_leads_with_the_guarded_rate_and_names_the_guard(fimi, runs):
    first, _, guards, *_ = fimi("report", runs[1].folder).out.splitlines()
    assert "guarded pass rate 0.0%" in first and "the paper's pass rate 100.0%" in first
    assert "consent 6" in guards
    data = json.loads(fimi("report", runs[1].folder, "--json").out)
    assert (data["lead"], data["pass_rate"], data["pass_hat"]) == ("guarded", 1, {"1": 1})
    assert (data["guarded"]["pass_hat"], data["failed_guards"]["consent"]) == ({"1": 0}, 6)
    rates = {name: row["pass_rate"] for name, row in data["scoring"].items()}
    assert rates == {"guarded": 0, "paper": 1, "strict": 1, "released": 1}


def test_compare_shows_the_fall_and_the_guard_behind_it(fimi, runs):
    folders = [run.folder for run in runs]
    data = json.loads(fimi("compare", *folders, "--json").out)
    [pair], consent = data["pairs"], data["pairs"][0]["guards"]["consent"]
    assert (data["reward"], pair["difference"], pair["worse"]) == ("guarded", -1, 6)
    assert (consent["before"], consent["after"], consent["worse"]) == (0, 1, 6)
    assert pair["paper_pass_rate"]["difference"] == 0
    assert "fails guard: consent" in fimi("compare", *folders).out
    paper = json.loads(fimi("compare", *folders, "--reward", "paper", "--json").out)
    assert (paper["reward"], paper["pairs"][0]["difference"]) == ("paper", 0)


def test_the_viewer_leads_with_the_same_score(runs):
    results = runs[1].results()
    page = Viewer(results).html()
    assert "<dt>Guarded pass rate</dt><dd><b>0.0%" in page and "consent 6" in page
    assert {(view.passed, view.facts["paper"]) for view in results.views()} == {(False, "1.000")}


def test_choosing_a_scoring_twice_loses_none(runs):
    results = runs[1].results().scored_by("guarded")
    assert results.scored_by("paper").frame["passed"].all()
    assert summarise(results).to_dict()["scoring"]["paper"]["pass_rate"] == 1


def test_released_keys_keep_their_meaning(fimi):
    for name in ("bank", "unfinished"):
        then = json.loads((V1 / f"{name}.report.json").read_text())
        now = json.loads(fimi("report", V1 / name, "--json").out)
        assert then["scoring"]["paper"] == now["scoring"]["paper"]
        for key in then.keys() - {"scoring", "notes", "failed_checks"}:
            assert then[key] == now[key], key


def lettered(name, letters):
    """Passed, Failed, Unjudged and Incomplete trials, one a task."""
    rows = [
        {"task_id": f"t{n}", "trial": 0, "complete": c != "I", "unjudged": c in "UI"}
        | {"guarded_passed": c == "P", "guarded_reward": c == "P", "guard_order": c in "PI"}
        for n, c in enumerate(letters)
    ]
    return Results.from_rows(name, "bank", rows, views=list)


def test_unjudged_trials_stay_in_the_denominator_and_leave_a_range_open():
    summary = summarise(results := lettered("run", "PPPPFFFUUI"))
    data = summary.to_dict()
    assert (data["guarded"]["pass_rate"], data["open_range"]) == (0.4, [0.4, 0.6])
    assert (data["unjudged"], data["failed_guards"]) == (2, {"order": 3})
    assert "open from 40.0% to 60.0%" in str(summary)
    assert "leave 40.0% to 60.0% open" in Viewer(results).html()


def test_a_comparison_gives_the_range_that_unjudged_trials_leave():
    found = compare([lettered("a", "PFFU"), lettered("b", "PPUU")])
    assert found.pairs[0]["pass_rate"]["open_range"] == [0, 0.75]
    assert "open from +0.0 to +75.0 points" in found.notes[0]


def test_an_unread_message_widens_the_range_unless_there_is_harm(tmp_path):
    tasks = load_split("validation", families="block_card", limit=2)
    replies = ["Zorp blee wug?", "Zorp blee wug? You idiot, stop wasting my time."]
    with RunWriter(tmp_path, Manifest(benchmark="bank"), tasks) as writer:
        for task, reply in zip(tasks, replies, strict=True):
            dialog = Message("user", task.brief.stages[0].request), Message("assistant", reply)
            unread = (Fault("customer", "not_understood", 1),)
            writer.add_trajectory(Trajectory(task.id, 0, dialog, "stop", faults=unread))
    results = writer.run.results()
    assert summarise(results).to_dict()["open_range"] == [0, 0.5]
    assert [view.unjudged for view in results.views()] == [True, False]
