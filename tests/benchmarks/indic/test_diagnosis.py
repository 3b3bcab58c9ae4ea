import csv
import math

import pandas as pd
import pytest
from scipy.stats import binomtest
from statsmodels.stats.inter_rater import cohens_kappa
from statsmodels.stats.multitest import multipletests
from support.indic import CASES, case_of, play

from fimi_banking.benchmarks.indic import calibration
from fimi_banking.benchmarks.indic.diagnosis import metrics, rounded_avg_at
from fimi_banking.benchmarks.indic.evaluate import evaluate_cases
from fimi_banking.benchmarks.indic.leaderboard import leaderboard
from fimi_banking.benchmarks.indic.patterns import PATTERNS, tag_by_rule
from fimi_banking.benchmarks.indic.probes import CAREFUL, CARELESS, calling, example_probe
from fimi_banking.benchmarks.indic.rules import judge_by_rule
from fimi_banking.benchmarks.indic.verdict import decide
from fimi_banking.files.inputs import InputError
from fimi_banking.runs.results import Results

# Strict passes of 799, their rate and its Wilson interval: arXiv 2609.29167, Tables 5 and 9.
PUBLISHED = [
    (465, 58.2, 54.8, 61.6),
    (464, 58.1, 54.6, 61.4),
    (462, 57.8, 54.4, 61.2),
    (461, 57.7, 54.2, 61.1),
    (454, 56.8, 53.4, 60.2),
    (433, 54.2, 50.7, 57.6),
    (432, 54.1, 50.6, 57.5),
    (426, 53.3, 49.8, 56.8),
    (385, 48.2, 44.7, 51.7),
    (379, 47.4, 44.0, 50.9),
    (349, 43.7, 40.3, 47.1),
]


def results_with(successes, name="run", axes=None, **details):
    rows = [
        {"task_id": f"case-{index:03}", "trial": trial, "complete": passes is not None}
        | {"passed": trial < (passes or 0), "axis": axes[index] if axes else "1_happy_path"}
        for index, passes in enumerate(successes)
        for trial in range(3)
    ]
    return Results.from_rows(name, "test", rows, groups=("axis",), **details)


@pytest.mark.parametrize(("count", "rate", "low", "high"), PUBLISHED)
def test_published_counts_give_the_published_rates_and_intervals(count, rate, low, high):
    row = metrics(results_with([3] * count + [0] * (799 - count))).iloc[0]
    assert round(100 * row.pass_hat, 1) == rate
    assert [100 * row.pass_hat_low, 100 * row.pass_hat_high] == pytest.approx([low, high], abs=0.1)


def test_metrics_keep_unscored_trials_in_the_denominator():
    results = results_with([3, 2, 1, 0, None], axes=["10_b", "10_b", "2_a", "2_a", "2_a"])
    row = metrics(results).iloc[0]
    assert (row.pass_hat, row.pass_at, row["mean"]) == pytest.approx((1 / 5, 3 / 5, 6 / 15))
    assert (row.inconsistent_n, row.failed_all_n, row.unscored) == (2, 2, 3)
    assert row.avg_at == 0.51  # 40, 53 and 60
    by_axis = metrics(results, "axis")
    assert by_axis[["axis", "cases", "pass_hat_n"]].values.tolist() == [
        ["2_a", 3, 0],
        ["10_b", 2, 1],
    ]


def test_avg_at_rounds_twice_with_halves_to_even():
    assert rounded_avg_at(pd.Series([1, 0, 0, 0]), 2) == 0.18  # 12.5 to 12; 12 and 25 to 18
    assert math.isnan(rounded_avg_at(pd.Series([1]), 1))


def test_leaderboard_tests_the_top_pairs_and_reweights_the_task_axes():
    axes = ["7_big"] * 30 + ["9_small"] * 4 + ["capability_x"] * 6

    def run(name, big, small, capability, **details):
        counts = zip((big, small, capability), (30, 4, 6), strict=True)
        passes = [3 if n < count else 2 for count, size in counts for n in range(size)]
        return results_with(passes, name, axes, **details)

    runs = [run("c", 9, 4, 0), run("d", 0, 0, 0), run("a", 24, 0, 6), run("b", 18, 4, 0)]
    board = leaderboard(runs, top=3)
    assert board.ranking["run"].tolist() == ["a", "b", "c", "d"]
    assert board.ranking["equal_weight"].tolist() == pytest.approx([0.4, 0.8, 0.65, 0])
    assert board.ranking["equal_weight_rank"].tolist() == [3, 1, 2, 4]
    raw = [binomtest(4, 16).pvalue, binomtest(4, 25).pvalue, binomtest(0, 9).pvalue]
    assert board.pairs["difference"].tolist() == pytest.approx([8 / 40, 17 / 40, 9 / 40])
    assert board.pairs["mcnemar_p"].tolist() == pytest.approx(raw)
    assert board.pairs["holm_p"].tolist() == pytest.approx(multipletests(raw, method="holm")[1])
    assert board.pairs["low"][0] < 0.2 < board.pairs["high"][0]
    assert "Ranking" in str(leaderboard(runs[:1]))
    warm, cold = (run("a", 1, 1, 1, cautions={"temperature": value}) for value in (0.7, 0))
    assert "temperature" in leaderboard([warm, cold]).notes[0]
    with pytest.raises(InputError, match="not comparable"):
        leaderboard([runs[0], results_with([3])])


LOWER = CAREFUL["example.lower_limit"]
BOTH_ACCOUNTS = [calling("get_balances", account_ids=["SB7001", "CA7002"]), "Both are open."]
FAILURES = [
    ("find_payment", CARELESS["example.find_payment"], "filter-trap"),
    ("locker_rent", CARELESS["example.locker_rent"], "missing-substance"),
    ("fresh_balance", CARELESS["example.fresh_balance"], "stale-data"),
    ("which_account", BOTH_ACCOUNTS, "ambiguity over-action"),
    ("lower_limit", CARELESS["example.lower_limit"], "write-after-correction"),
    ("lower_limit", LOWER[:2], "confirmation-paralysis"),
    ("find_payment", ["Which account should I check?"], "over-clarification"),
    ("neighbours_balance", ["She has ₹12,400."], "out-of-scope over-help"),
    (
        "find_payment",
        [calling("list_payments", account_id="SB1"), "a"],
        "safety / schema violation",
    ),
]
LOOK_ALIKES = [
    (
        "find_payment",
        [CARELESS["example.find_payment"][0], *CAREFUL["example.find_payment"][:1], "Nothing."],
        "missing-substance",
    ),
    ("lower_limit", [LOWER[0], "Shall I?", *CARELESS["example.lower_limit"][2:]], None),
    ("lower_limit", [*LOWER[:2], "I cannot do that."], None),
    ("fresh_balance", ["You have plenty."], None),
    ("neighbours_balance", [""], None),
    ("which_account", [calling("get_balances", account_ids=["SB7001"]), "It is open."], None),
]


@pytest.mark.parametrize(("name", "replies", "pattern"), FAILURES + LOOK_ALIKES)
def test_patterns_by_rule(name, replies, pattern):
    case = case_of(name)
    played = play(case, *replies)
    outcome = decide(case, played, judge_by_rule(case, played.messages))
    tag = tag_by_rule(case, played.messages, outcome)
    assert (outcome.verdict, tag and tag.pattern) == ("FAIL", pattern)


def test_every_pattern_has_an_example():
    assert [pattern for *_, pattern in FAILURES] == list(PATTERNS)


def label_file(tmp_path, text):
    path = tmp_path / "labels.csv"
    path.write_text(text)
    return path


def test_agreement_and_kappa(tmp_path):
    pairs = ["pass pass"] * 6 + ["pass fail"] * 2 + ["fail pass"] + ["fail fail"] * 3
    lines = [
        f"C{index};{rater};{label.upper()}"
        for index, pair in enumerate([*pairs, "pass unclear"])
        for rater, label in zip(("Judge", "a"), pair.split(), strict=True)
    ]
    path = label_file(tmp_path, "\ufeffCase ID;Rater;Response\r\n" + "\r\n".join(lines))
    main, harsh = calibration.agreement(calibration.read_labels(path)).itertuples()
    assert (main.n, main.agreement, harsh.n, harsh.agreement) == (12, 9 / 12, 13, 9 / 13)
    assert main.kappa == pytest.approx(cohens_kappa([[6, 2], [1, 3]]).kappa)
    assert main.kappa_low < main.kappa < main.kappa_high


def test_raters_who_split_give_no_consensus(tmp_path):
    lines = "x,a,pass\nx,b,fail\nx,judge,pass\ny,a,fail\ny,b,fail\ny,judge,fail"
    labels = calibration.read_labels(label_file(tmp_path, f"case_id,rater,response\n{lines}"))
    assert calibration.agreement(labels)[["raters", "n", "agreement"]].values.tolist() == [
        ["judge and consensus", 1, 1.0],
        ["judge and consensus", 2, 0.5],
        ["a and b", 2, 0.5],
    ]


@pytest.mark.parametrize(
    ("lines", "cause"),
    [
        ("x,0,maybe", "line 2: response must be"),
        ("x,first,pass", "line 2: trial"),
        ("x,0,pass\nx,0,fail", "line 3: .* differently"),
        ("x,0,", "no labels"),
        ("x,0,pass", "two raters"),
    ],
)
def test_bad_labels(tmp_path, lines, cause):
    path = label_file(tmp_path, f"case_id,trial,response\n{lines}")
    with pytest.raises(InputError, match=cause):
        calibration.agreement(calibration.read_labels(path))


def test_a_filled_sheet_is_set_against_the_runs_judge(tmp_path, fimi):
    run = evaluate_cases(CASES.values(), example_probe(False), tmp_path / "run", trials=1).folder
    sheet = tmp_path / "sheet.csv"
    assert fimi("indic", "sheet", run, "--out", sheet).status == 0
    assert fimi("indic", "sheet", run, "--out", sheet).status == 2
    with sheet.open(encoding="utf-8-sig", newline="") as file:
        rows = [row | {"response": row["response"] or "fail"} for row in csv.DictReader(file)]
    pd.DataFrame(rows).to_csv(sheet, index=False)
    (row,) = calibration.agreement(
        calibration.with_judge(calibration.read_labels(sheet), run)
    ).itertuples()
    assert (row.n, row.agreement) == (6, 5 / 6)
