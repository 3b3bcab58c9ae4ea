"""The verdict rule, its interval, and the ledger on studies with known effects."""

import csv
import io
import math
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from support.paper import drawn, section, whole
from support.scores import case_run, dpo_record, grpo_record, task_run, whole_study

from fimi_banking.benchmarks.conduct_measures import headline_change
from fimi_banking.exhibits.claims import ledger as claims
from fimi_banking.exhibits.claims.readings import gain, mean_levels
from fimi_banking.exhibits.claims.verdicts import (
    FALLS,
    RISES,
    Condition,
    over_tasks_and_seeds,
    weakest,
)
from fimi_banking.exhibits.render.tables import Value
from fimi_banking.exhibits.study import Study
from fimi_banking.exhibits.study.cases import CONDUCT, OVER_REFUSAL
from fimi_banking.exhibits.study.estimates import PASS_RATE
from fimi_banking.exhibits.study.evidence import Evidence


def ledger_of(*runs, topics=("grpo",)):
    study = Study(None, runs)
    text = claims.ledger(study, whole(study, *topics).claims).csv
    return {line["id"]: line for line in csv.DictReader(io.StringIO(text))}


@pytest.fixture(scope="module")
def study():
    return whole_study()


@pytest.fixture(scope="module")
def ledger(study):
    return ledger_of(*study.runs, topics=())


@pytest.mark.parametrize(
    ("condition", "low", "high", "finding"),
    [
        (RISES, 0.01, 0.2, "agrees"),
        (RISES, 0.0, 0.2, "is inconclusive"),
        (RISES, -0.1, 0.2, "is inconclusive"),
        (RISES, -0.1, 0.0, "disagrees"),
        (FALLS, -0.2, -0.1, "agrees"),
        (FALLS, 0.1, 0.2, "disagrees"),
        (Condition("below", 0.03), -0.5, 0.029, "agrees"),
        (Condition("below", 0.03), 0.0, 0.03, "is inconclusive"),
        (Condition("above", -0.03), -0.02, -0.01, "agrees"),
        (RISES, 0.1, 0.1, "is inconclusive"),
        (RISES, math.nan, math.nan, "is inconclusive"),
    ],
)
def test_the_rule(condition, low, high, finding):
    assert condition.finding(Value((low + high) / 2, "+.1%", low, high)) == finding


@pytest.mark.parametrize(("fixed", "finding"), [(5, "is inconclusive"), (6, "agrees")])
def test_few_changed_tasks_need_what_mcnemar_needs(fixed, finding):
    change = over_tasks_and_seeds([pd.Series(np.arange(1000) < fixed)], "+.1%")
    assert RISES.finding(change) == finding


def test_two_tasks_out_of_two_prove_nothing():
    assert RISES.finding(over_tasks_and_seeds([pd.Series([1, 1])], "+.1%")) == "is inconclusive"


def test_the_interval_covers_a_zero_effect_when_seeds_differ():
    random, covered, covered_by_one = np.random.default_rng(0), 0, 0
    for _ in range(100):
        base = random.random(300) < 0.5
        rates = 0.5 + random.normal(0, 0.08, 3)
        changes = [pd.Series((random.random(300) < rate) * 1.0 - base) for rate in rates]
        both = over_tasks_and_seeds(changes, "+.1%")
        tasks_only = over_tasks_and_seeds([sum(changes) / 3], "+.1%")
        covered += both.low < 0 < both.high
        covered_by_one += tasks_only.low < 0 < tasks_only.high
    assert covered_by_one < 85 < 89 < covered


def test_a_joint_claim_needs_every_part():
    clear, unclear, lost = (Value(x, "+.1%", x - 0.05, x + 0.05) for x in (0.2, 0.01, -0.2))
    findings = [RISES.finding(weakest([clear, other])) for other in (clear, unclear, lost)]
    assert findings == ["agrees", "is inconclusive", "disagrees"]


def test_known_effects_get_their_verdicts(ledger):
    expected = {
        "grpo_pass_rate_gain": "pocket analogue agrees",
        "grpo_token_change": "pocket analogue agrees",
        "dpo_conduct_gain": "pocket analogue agrees",
        "dpo_over_refusal_change": "pocket analogue disagrees",
        "dpo_over_control": "pocket analogue is inconclusive",
        "divergences_in_arguments": "pocket analogue disagrees",
        "teacher_margin_from_rejected": "pocket analogue agrees",
        "routes_complementary": "pocket analogue agrees",
        "deep_slice_change": "pocket analogue agrees",
        "strict_penalty_growth": "pocket analogue agrees",
        "ladder_steps": "not measured",
        "trained_e4b_matches_12b": "needs the paper's scale",
    }
    assert {name: ledger[name]["verdict"] for name in expected} == expected


def test_every_verdict_follows_from_its_own_line(ledger):
    assert tuple(ledger["dpo_conduct_gain"])[:7] == claims.COLUMNS
    measured = [line for line in ledger.values() if line["measured"]]
    assert len(measured) >= 20
    for line in measured:
        side, bound = line["holds_if"].split()
        value = Value(float(line["measured"]), "", float(line["ci_low"]), float(line["ci_high"]))
        assert value.low <= value.value <= value.high and int(line["n"]) > 0
        assert line["verdict"] == f"pocket analogue {Condition(side, float(bound)).finding(value)}"


def test_every_figure_stands_in_the_table_that_its_claim_cites(study):
    found = whole(study)
    for claim in (claim for claim in found.claims if claim.found.seeds):
        exhibit = found.exhibits[claim.exhibit]
        assert str(claim.found.value) in exhibit.files()[f"tables/{claim.exhibit}.md"].decode()


def test_a_headline_gain_is_the_mean_over_seeds(study, ledger):
    rates = {
        run.arm: run.results.frame["passed"].mean() for run in study.runs if run.name == run.arm
    }
    mean = np.mean([rates[f"grpo{seed}"] for seed in ("", "_seed1", "_seed2")]) - rates["base"]
    line = ledger["grpo_pass_rate_gain"]
    assert (float(line["measured"]), line["seeds"]) == (pytest.approx(mean, abs=1e-6), "3")
    assert float(line["published"]) == 0.087
    assert float(ledger["dpo_conduct_gain"]["published"]) == pytest.approx(26 / 108, abs=1e-6)


def test_a_seed_that_did_not_train_is_left_out_of_the_mean_and_named():
    runs = task_run("base", 0.5, tasks=80), task_run("grpo", 0.9, tasks=80)
    idle = task_run("grpo_seed1", 0.5, tasks=80, trained=False)
    alone, beside = (ledger_of(*each)["grpo_pass_rate_gain"] for each in (runs, (*runs, idle)))
    assert beside == alone | {"did_not_train": "grpo_seed1", "runs": "base; grpo; grpo_seed1"}


def test_a_method_is_still_held_against_a_control_that_did_not_train():
    runs = task_run("base", 0.5, tasks=80), task_run("grpo", 0.9, tasks=80)
    control = task_run("control", 0.5, tasks=80, trained=False, matches="grpo")
    line = ledger_of(*runs, control)["grpo_over_control"]
    lead = runs[1].results.frame["passed"].mean() - control.results.frame["passed"].mean()
    assert float(line["measured"]) == pytest.approx(lead, abs=1e-6)
    assert (line["verdict"], line["did_not_train"]) == ("pocket analogue agrees", "control")


def test_the_mean_of_several_bases_has_an_interval_that_covers_their_spread():
    rates = {"base": 0.5, "base_seed1": 0.6, "base_seed2": 0.7}
    runs = tuple(task_run(arm, rate) for arm, rate in rates.items())
    [panel] = mean_levels(Study(None, runs), "base", {"pass rate": PASS_RATE})
    [value], each = panel.values("pass rate"), [PASS_RATE.level(run).value for run in runs]
    assert value.value == pytest.approx(np.mean(each))
    assert value.low < min(each) and max(each) < value.high
    assert not mean_levels(Study(None, runs[:1]), "base", {"pass rate": PASS_RATE})


def test_an_arm_that_did_not_train_gives_no_row_no_figure_and_no_verdict():
    runs = [task_run("base", 0.5, tasks=40), case_run("base", 0.5, each=2)]
    for arm in ("grpo", "dpo", "dpo_grpo"):
        runs += [
            task_run(arm, 0.9, tasks=40, trained=False),
            case_run(arm, 0.9, each=2, trained=False),
        ]
    study = Study(None, tuple(runs))
    found = whole(study)
    verdicts = {claim.id: claim.verdict for claim in found.claims}
    for name in (
        "grpo_pass_rate_gain",
        "grpo_token_change",
        "dpo_conduct_gain",
        "routes_complementary",
    ):
        assert verdicts[name] == "did not train"
    assert verdicts["grpo_over_control"] == "not measured"
    ledger = claims.ledger(study, found.claims)
    for line in csv.DictReader(io.StringIO(ledger.csv)):
        assert not (line["did_not_train"] and line["measured"])
    for exhibit in (ledger, *found.exhibits.values()):
        idle = any(run.name in exhibit.runs for run in runs[2:])
        assert exhibit.caption.count("did not train") == idle
        for panel in (panel for panel in exhibit.panels if panel.source == "measured"):
            assert not {"grpo", "dpo", "grpo − base"} & {*panel.labels, *panel.columns}


def test_conduct_changes_equal_the_suites_own_headline(study):
    base, dpo = (study.get(arm, "conduct") for arm in ("base", "dpo"))
    theirs = headline_change(base.results, dpo.results)
    assert CONDUCT.change(base, dpo).value == pytest.approx(theirs.conduct.value)
    assert OVER_REFUSAL.change(base, dpo).value == pytest.approx(theirs.over_refusal.value)
    assert CONDUCT.p_value(base, dpo) == theirs.conduct_p


def test_runs_that_cannot_be_paired_are_not_measured():
    base, other_tasks = task_run("base", 0.5, tasks=40), task_run("grpo", 0.9, tasks=44)
    assert not gain(Study(None, (base, other_tasks)), "base", "grpo").runs
    judged = [task_run(arm, 0.5, tasks=40) for arm in ("base", "grpo")]
    for run in judged:
        vars(run)["results"] = replace(run.results, identity={"judge": run.arm})
    assert ledger_of(*judged)["grpo_pass_rate_gain"]["verdict"] == "not measured"


def test_one_trial_gives_no_band_and_another_model_no_pocket_verdict():
    options = {"tasks": 200, "trials": 1, "tokens": 0, "model": "mine"}
    runs = task_run("base", 0.8, **options), task_run("grpo", 0.4, **options)
    lines = ledger_of(*runs, topics=("grpo", "cost", "ladder"))
    assert lines["grpo_pass_rate_gain"]["verdict"] == "analogue disagrees"
    for name in ("learnable_band", "grpo_learnable_change", "grpo_token_change"):
        assert (lines[name]["verdict"], lines[name]["measured"]) == ("not measured", "")


def test_one_inverted_rung_fails_the_ladder_but_not_its_span(monkeypatch):
    rungs = {"ladder_32x2": (1, 0.2), "ladder_64x2": (2, 0.8), "base": (3, 0.5)}
    monkeypatch.setattr(Evidence, "parameters", property(lambda run: rungs[run.arm][0]))
    lines = ledger_of(
        *(task_run(arm, rate, tasks=200) for arm, (_, rate) in rungs.items()), topics=["ladder"]
    )
    assert lines["ladder_span"]["verdict"] == "pocket analogue agrees"
    assert lines["ladder_steps"]["verdict"] == "pocket analogue disagrees"


def test_no_runs_give_no_finding():
    assert {line["verdict"] for line in ledger_of(topics=()).values()} == {
        claims.NOT_MEASURED,
        claims.NEEDS_SCALE,
    }


def test_two_claims_cannot_share_an_id():
    with pytest.raises(ValueError, match="two claims are called twin"):
        claims.ledger(Study(), [claims.Claim("twin", text, "") for text in ("one", "other")])


def test_every_claim_cites_an_exhibit_and_survives_missing_arms():
    found = whole(Study(None, (case_run("dpo", 0.9, each=2), task_run("grpo", 0.5, tasks=8))))
    assert {claim.exhibit for claim in found.claims} <= found.exhibits.keys()


def test_our_suite_and_the_benchmark_never_share_a_panel():
    ours, theirs = case_run("base", 0.6, each=2), case_run("mine", 0.9, 0, "indicbankbench", 2)
    for name in ("table_07_judged_metrics", "indic_gate_counts"):
        panels = [panel for panel in drawn(name, Study(None, (ours, theirs))).panels if panel.runs]
        assert {panel.runs for panel in panels} == {(ours.name,), (theirs.name,)}
        for panel in panels:
            assert ("IndicBankBench" in panel.about) == (panel.runs == (theirs.name,))


def test_the_caption_names_each_recorded_departure():
    record = dpo_record("the closest sample", "It cannot follow a rubric.")
    runs = (case_run("dpo_self", 0.7, each=2, training=record),)
    for name in ("extra_dpo_constructions", "extra_dpo_margins"):
        assert "dpo_self: It cannot follow a rubric." in drawn(name, Study(None, runs)).caption


def test_inflation_is_the_best_heldout_score_minus_the_chosen_one():
    log = grpo_record((0.5, 0.50), (0.7, 0.60), (0.6, 0.64), (0.7, 0.62))
    panel = drawn(
        "extra_grpo_selection", Study(None, (task_run("grpo", 0.6, training=log),))
    ).panels[1]
    [row] = panel.rows
    assert (row["step by validation"], row["step by held-out"]) == (20, 40)
    assert row["inflation"].value == pytest.approx(0.04)


def test_luck_matches_a_simulation():
    scores = np.random.default_rng(0).binomial(400, 0.6, (20_000, 3)) / 400
    simulated = scores.max(axis=1).mean() - 0.6
    luck = section("extra_grpo_selection", Study()).names["luck"]
    assert luck(3, 0.6 * 0.4, 400) == pytest.approx(simulated, rel=0.03)
