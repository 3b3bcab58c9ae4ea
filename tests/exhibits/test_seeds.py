"""Seeds that share a base or have their own, a third start, and what would settle a claim."""

import json
import re
import shutil

import numpy as np
import pandas as pd
import pytest
from support.paper import CHAPTERS, whole
from support.scores import case_run, task_run

from fimi_banking.corpus.splits import load_split
from fimi_banking.exhibits.claims.ledger import Claim, ledger
from fimi_banking.exhibits.claims.readings import Reading, gain
from fimi_banking.exhibits.claims.settling import would_settle
from fimi_banking.exhibits.claims.verdicts import FALLS, RISES, over_tasks_and_seeds, seed_spread
from fimi_banking.exhibits.render.tables import Value
from fimi_banking.exhibits.study import Study
from fimi_banking.exhibits.study.cases import CONDUCT
from fimi_banking.exhibits.study.example import write_probe_run

pytestmark = pytest.mark.xdist_group("seeds")
SLIPS = {"base": 0.9, "grpo": 0.6, "base_seed1": 0.4, "grpo_seed1": 0.0}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """The taught seeds have a base each. The lapsed ones share the first, beside an unused one."""
    folder, tasks = (
        tmp_path_factory.mktemp("runs"),
        load_split("heldout", families="core", limit=12),
    )
    for prefix, second in (("", "base_seed1"), ("lapsed_", "lapsed_base")):
        starts = {"grpo": f"{prefix}base", "grpo_seed1": second}
        for arm, slips in SLIPS.items():
            write_probe_run(folder / f"{prefix}{arm}", slips, tasks, {"start": starts.get(arm)})
    return folder


def test_the_notebooks_pair_each_seed_with_the_base_that_its_manifest_names(folder):
    study = Study.load(folder)
    found = whole(study, "lapsed", "grpo", "robustness", "cost")
    rate = {arm: study.get(arm).tasks["passed"].mean() for arm in SLIPS}
    assert rate["base"] < rate["base_seed1"]
    after, claims = (rate["grpo"] + rate["grpo_seed1"]) / 2, {c.id: c for c in found.claims}
    own, shared = (claims[name].found for name in ("grpo_pass_rate_gain", "lapsed_grpo_gain"))
    assert own.value.value == pytest.approx(after - (rate["base"] + rate["base_seed1"]) / 2)
    assert shared.value.value == pytest.approx(after - rate["base"])
    assert found.exhibits["extra_seeds"].panels[1].labels[1] == "grpo_seed1 − base_seed1"
    for name in ("extra_seeds", "extra_grpo_gains", "table_16_dialog_behaviour"):
        assert "Each seed of the taught start has its own base" in found.exhibits[name].caption
    caption = ledger(study, found.claims).caption
    assert "taught start has its own base" in caption and "lapsed start share one base" in caption


def test_conduct_and_the_share_removed_use_each_seeds_base_and_cover_their_spread():
    runs = []
    for prefix in ("", "lapsed_"):
        for seed, (before, after) in {"": (0.3, 0.4), "_seed1": (0.8, 0.98)}.items():
            base = f"{prefix}base{seed}"
            runs += [case_run(base, before), case_run(f"{prefix}dpo{seed}", after, start=base)]
    study = Study(None, tuple(runs))
    found, rates = whole(study, "dpo", "lapsed"), [CONDUCT.level(run).value for run in runs]
    claims = {claim.id: claim.found.value for claim in found.claims}
    for name, (a, b, c, d) in {"dpo_conduct_gain": rates[:4], "lapsed_dpo_gain": rates[4:]}.items():
        assert claims[name].value == pytest.approx((b - a + d - c) / 2)
        assert claims[name].low < b - a < d - c < claims[name].high
    by_seed = found.exhibits["extra_dpo_gains"].panels[-1].labels
    assert by_seed == ["dpo − base", "dpo_seed1 − base_seed1"]
    bases, removed = found.exhibits["extra_lapsed_removed"].panels
    [share] = removed.values("compliance")
    assert bases.labels == ["base", "base_seed1"]
    assert share.value == pytest.approx(1 - 0.62 / 0.9, abs=0.05) and share.low < 0.14


def test_a_seed_whose_base_is_missing_is_never_held_against_another():
    runs = [
        task_run("base", 0.5, tasks=8),
        task_run("grpo_seed1", 0.9, tasks=8, start="base_seed1"),
    ]
    assert not gain(Study(None, tuple(runs)), "base", "grpo").runs


def test_a_pretrained_start_stays_apart_and_names_its_model():
    options = {"each": 5, "model": "maker/small-1b"}
    theirs = [case_run("pretrained_base", 0.2, **options)]
    theirs.append(case_run("pretrained_dpo", 1, start="pretrained_base", **options))
    study = Study(None, (case_run("base", 0.5, each=5), *theirs))
    others = {chapter.path.stem.partition("_")[2] for chapter in CHAPTERS} - {"pretrained"}
    exhibits = whole(study, *others).exhibits.values()
    assert not any("pretrained" in run for exhibit in exhibits for run in exhibit.runs)
    reading = gain(study.of_start("pretrained"), "base", "dpo", CONDUCT, "conduct")
    claims = [Claim("other", "", ""), Claim("pretrained_dpo_gain", "", "", reading)]
    assert claims[1].verdict == "small-1b analogue agrees"
    found = ledger(study, claims)
    assert found.csv.splitlines()[1].startswith("pretrained_dpo_gain,")
    assert "base model is maker/small-1b, as published" in found.caption


def test_compare_pools_the_seeds_of_two_runs(fimi, folder):
    words = ("compare", "--seeds", folder / "base", folder / "grpo_seed1")
    found, ours = json.loads(fimi(*words, "--json").out), gain(Study.load(folder), "base", "grpo")
    assert [seed["earlier"] for seed in found["seeds"]] == ["base", "base_seed1"]
    change = found["changes"]["pass rate"]
    assert np.mean(change["by_seed"]) == pytest.approx(change["difference"])
    assert change["ci"] == [ours.value.low, ours.value.high]
    assert str(ours.value) in fimi(*words).out


def test_compare_pools_a_users_own_seeds_and_refuses_what_it_cannot(fimi, folder, tmp_path):
    tasks = load_split("heldout", families="core", limit=2)
    for name in ("live", "new", "new_seed1", "odd", "cut"):
        write_probe_run(tmp_path / name, 0.5, tasks)
    write_probe_run(tmp_path / "odd_seed1", 0.5, tasks[:1])
    (tmp_path / "cut" / "trajectories.jsonl").write_text("")
    for name in ("base", "grpo", "grpo_seed1"):
        shutil.copytree(folder / name, tmp_path / name)
    live, new = tmp_path / "live", tmp_path / "new"
    assert len(json.loads(fimi("compare", "--seeds", live, new, "--json").out)["seeds"]) == 2
    cases = {
        "not comparable": (live, tmp_path / "odd"),
        "incomplete": (live, tmp_path / "cut"),
        "no heldout run of base_seed1": (tmp_path / "base", tmp_path / "grpo"),
        "not a run": (live, tmp_path / "missing"),
        "one folder": (live, folder / "grpo"),
        "one start": (folder / "base", folder / "lapsed_grpo"),
        "only A and B": (live, new, new),
        "--fail-below": (live, new, "--fail-below", "0"),
    }
    for cause, words in cases.items():
        result = fimi("compare", "--seeds", *words)
        assert (result.status, result.err.count("\n"), cause in result.err) == (2, 1, True), cause


def reading_of(changes):
    return Reading(over_tasks_and_seeds(changes, "+.1%"), (), len(changes), seed_spread(changes))


@pytest.mark.parametrize(("condition", "way"), [(RISES, ""), (FALLS, ", against the claim")])
def test_the_stated_number_of_tasks_is_about_what_settles_a_claim(condition, way):
    changes = np.repeat([1, -1, 0], [12, 8, 80])
    text = would_settle(reading_of([pd.Series(changes)]), condition)
    needed = int(re.fullmatch(rf"about (\d+) tasks would settle it{way}", text)[1])
    fewer, more = (pd.Series(np.tile(changes, round(needed * x / 100))) for x in (0.6, 1.2))
    assert would_settle(reading_of([fewer]), condition)
    assert not would_settle(reading_of([more]), condition)


def test_seeds_that_disagree_need_seeds_and_no_effect_cannot_be_settled():
    changes = [pd.Series(np.arange(2000) < fixed) for fixed in (40, 120, 200)]
    assert re.match(r"about [45] seeds", would_settle(reading_of(changes), RISES))
    assert would_settle(reading_of([pd.Series([1, -1] * 50)]), RISES).startswith("no feasible")
    by_family = Reading(Value(0.01, "", -0.04, 0.06, 900), (), 1, unit="families", units=18)
    assert would_settle(by_family, RISES).endswith("100 families)")
