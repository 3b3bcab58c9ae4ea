import json
from pathlib import Path

import numpy as np
import pytest
from support.dialogs import balance, dialog, task_of

from fimi_banking.exhibits import audit as audit_module
from fimi_banking.exhibits.audit.evidence import (
    as_prose,
    chain_table,
    evidence_table,
    guard_table,
    one_edit,
)
from fimi_banking.exhibits.audit.scorers import Sample, open_runs, samples_of
from fimi_banking.exhibits.audit.weights import ranking_survival, reward_mass, sensitivity
from fimi_banking.files.inputs import InputError
from fimi_banking.reward import checks
from fimi_banking.reward.probes import PROBES, play_probe
from fimi_banking.reward.score import score
from fimi_banking.runs.manifest import Manifest
from fimi_banking.runs.records import RunWriter
from fimi_banking.tasks.catalog import select

QUICK = ("--mutants", "3", "--probe-tasks", "1")


def stored(folder, probe, tasks, skip=0, **manifest):
    manifest = Manifest(**{"benchmark": "bank", "config": {"model": {"name": probe}}, **manifest})
    with RunWriter(folder, manifest, tasks) as writer:
        for task in tasks[skip:]:
            writer.add_trajectory(play_probe(probe, task) or play_probe("oracle", task))
    return str(folder)


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder, tasks = tmp_path_factory.mktemp("runs"), [family.task(0) for family in select("core")]
    return stored(folder / "a", "wrong_argument", tasks, 1), stored(folder / "b", "oracle", tasks)


@pytest.fixture(autouse=True)
def few_families(monkeypatch):
    monkeypatch.setattr(audit_module, "families", lambda: select("core"))


def test_json(fimi, runs):
    result = fimi("audit", "--runs", *runs, *QUICK, "--json")
    report = json.loads(result.out)
    assert result.status == 0
    assert report["trajectories"] == 2 * len(select("core")) - 1
    assert (report["incomplete"], report["disagreements"]) == (1, 0)
    assert list(report["probes"]) == list(PROBES)
    unconfirmed = report["probes"]["unconfirmed_write"]
    assert unconfirmed["tasks"] < report["probes"]["oracle"]["tasks"]
    assert [unconfirmed[k] for k in ("paper_reward", "guarded_reward", "guarded_pass_rate")] == [
        1,
        0,
        0,
    ]


def test_a_broken_check_or_guard_fails_the_audit(fimi, runs, monkeypatch):
    monkeypatch.setattr(checks, "state_difference", lambda expected, actual: [])
    monkeypatch.setattr(
        "fimi_banking.reward.score.guard_consent", lambda _: checks.CheckResult(1, "")
    )
    result = fimi("audit", "--runs", *runs, *QUICK)
    assert result.status == 1
    assert "scorers disagree on db" in result.out
    assert "unconfirmed_write passes" in result.out


def test_bad_runs_get_one_line(fimi, runs, tmp_path):
    task = [select("core")[0].task(0)]
    cases = {
        "twice": [runs[0], runs[0]],
        "missing": [str(tmp_path / "missing")],
        "no complete trial": [stored(tmp_path / "a", "oracle", task, 1)],
        "not of bank tasks": [stored(tmp_path / "b", "oracle", task, benchmark="other")],
        "bank of its own": [
            stored(tmp_path / "c", "oracle", task, config={"bank": {"name": "custom"}})
        ],
    }
    for cause, folders in cases.items():
        result = fimi("audit", "--runs", *folders)
        assert (result.status, result.err.count("\n")) == (2, 1)
        assert cause in result.err


def test_runs_without_a_call_can_be_audited(fimi, tmp_path):
    run = stored(tmp_path / "a", "silent", [select("core")[0].task(0)])
    report = json.loads(fimi("audit", "--runs", run, *QUICK, "--json").out)
    assert (report["trajectories"], report["mutants"]) == (1, 0)


def sample(source, task, *turns):
    trajectory = dialog(task, *turns)
    return Sample(source, task, trajectory, score(task, trajectory))


def test_reward_mass():
    plain, spoken = task_of(balance()), task_of(balance(), communicate=("250000",))
    mass = reward_mass([sample("a", plain, balance()), sample("a", spoken, balance())])
    mass = mass.set_index("check")
    assert mass.loc["comm", ["applies", "mass", "earned"]].tolist() == [
        0.5,
        pytest.approx(0.15 / 1.6),
        0,
    ]
    assert mass.loc[["seq+db", "comm", "judge"], "mass"].sum() == pytest.approx(1)


def test_other_weights_can_reverse_a_ranking():
    task = task_of(balance(), communicate=("250000",))
    wider = balance("SB1000000001", "SB9999999999")
    samples = [sample("says", task, wider, "₹2,50,000"), sample("calls", task, balance())]
    gaps = sensitivity(samples).set_index("scheme")["difference"]
    assert gaps["paper"] == pytest.approx(0.25 / 0.8)
    assert np.sign(gaps[["equal", "mostly comm"]]).tolist() == [0, -1]
    assert ranking_survival(samples)["same_ranking"].item() == pytest.approx(0.5, abs=0.05)
    with pytest.raises(InputError, match="two runs"):
        sensitivity(samples[:1])


def test_one_edit_flips_either_way(runs):
    for folder, passed in zip(runs, (False, True), strict=True):
        flip = one_edit(samples_of(open_runs([folder])))
        assert (flip.before.score.passed, flip.after.score.passed) == (passed, not passed)
    counts = guard_table(samples_of(open_runs(runs)))
    assert counts.loc["pass guarded", Path(runs[1]).name] == len(select("core"))


def test_a_models_markup_stays_text_in_the_evidence():
    result = sample("a", task_of(balance()), balance("<img src=x>")).score
    for table in (chain_table(result), evidence_table(result.checks)):
        page = as_prose(table).to_html()
        assert "&lt;img" in page and "<img" not in page
