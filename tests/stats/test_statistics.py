import itertools
import math
import tracemalloc

import numpy as np
import pytest
from scipy import stats
from statsmodels.stats import contingency_tables, inter_rater, multitest, proportion

from fimi_banking.stats.agreement import cohen_kappa
from fimi_banking.stats.intervals import balanced_mean, bootstrap_mean, paired_bootstrap, wilson
from fimi_banking.stats.passes import avg_at, learnable_band, pass_at, pass_hat, pass_mean
from fimi_banking.stats.significance import holm, mcnemar_p, sign_test

# The IndicBankBench paper's leaderboard: strict passes of 799 cases, and the 95% Wilson interval.
PUBLISHED_WILSON = [
    (465, 54.8, 61.6), (464, 54.6, 61.4), (462, 54.4, 61.2), (461, 54.2, 61.1),
    (454, 53.4, 60.2), (433, 50.7, 57.6), (432, 50.6, 57.5), (426, 49.8, 56.8),
    (385, 44.7, 51.7), (379, 44.0, 50.9), (349, 40.3, 47.1),
]  # fmt: skip
# Its paired comparisons: the lead in cases, the bootstrap interval in points, and McNemar's p.
PUBLISHED_PAIRS = [
    (3, -2.13, 3.00, 0.848), (4, -2.63, 3.63, 0.810), (11, -1.63, 4.38, 0.410),
    (2, -2.50, 3.00, 0.929), (3, -2.63, 3.38, 0.869), (10, -2.00, 4.51, 0.498),
    (8, -1.75, 3.75, 0.533), (7, -2.25, 4.13, 0.652),
]  # fmt: skip


def outcomes(fixed, broken, n):
    before, after = np.zeros(n), np.zeros(n)
    after[:fixed] = 1
    before[fixed : fixed + broken] = 1
    return before, after


@pytest.mark.parametrize(("passes", "low", "high"), PUBLISHED_WILSON)
def test_wilson_gives_the_published_intervals(passes, low, high):
    estimate = wilson(passes, 799)
    assert round(100 * estimate.high, 1) == high
    if passes == 465:  # Printed as 54.8, which rounding twice would give.
        assert round(100 * estimate.low, 3) == 54.746
    else:
        assert round(100 * estimate.low, 1) == low


@pytest.mark.parametrize(("lead", "low", "high", "p_value"), PUBLISHED_PAIRS)
def test_a_published_p_value_implies_its_published_interval(lead, low, high, p_value):
    """The discordant counts are unpublished, so they are recovered from the p-value."""
    tables = [outcomes(lost + lead, lost, 799) for lost in range(30, 110)]
    matching = [table for table in tables if round(mcnemar_p(*table), 3) == p_value]
    estimate = paired_bootstrap(*matching[len(matching) // 2], seed=42)
    assert (100 * estimate.low, 100 * estimate.high) == pytest.approx((low, high), abs=0.26)


def test_the_four_published_rates_of_gemma_e4b():
    """349 cases always pass and 319 never; a mean of 52.1% splits the other 131."""
    successes = np.repeat([3, 2, 1, 0], [349, 71, 60, 319])
    rates = pass_hat(successes, 3, 3), pass_at(successes, 3, 3), pass_mean(successes, 3)
    assert [round(100 * rate.mean(), 1) for rate in rates] == [43.7, 60.1, 52.1]
    assert round(100 * avg_at(successes, 3, 3).mean()) == 57
    assert learnable_band(successes, 3) == (319 / 799, 131 / 799, 349 / 799, 799)


def test_pass_rates_equal_an_enumeration_of_trial_subsets():
    for n in range(1, 7):
        for passes, k in itertools.product(range(n + 1), range(1, n + 1)):
            subsets = list(itertools.combinations([1] * passes + [0] * (n - passes), k))
            assert pass_hat(passes, n, k) == pytest.approx(np.mean([all(s) for s in subsets]))
            assert pass_at(passes, n, k) == pytest.approx(np.mean([any(s) for s in subsets]))
    assert pass_hat(1990, 2000, 300) == pytest.approx(stats.hypergeom.pmf(300, 2000, 1990, 300))


def test_tasks_with_too_few_trials_are_marked_not_dropped():
    np.testing.assert_equal(pass_hat([3, 2, 0], [3, 2, 0], 3), [1, np.nan, np.nan])
    np.testing.assert_equal(pass_at([1, 1], [2, 1], 2), [1, np.nan])
    assert learnable_band([1, 1], [2, 1]) == (0, 1, 0, 1)


@pytest.mark.parametrize("confidence", [0.8, 0.95, 0.999])
def test_wilson_matches_statsmodels(confidence):
    for n in 1, 2, 7, 100, 100_000:
        for passes in {0, 1, n // 3, n - 1, n}:
            expected = proportion.proportion_confint(passes, n, 1 - confidence, "wilson")
            estimate = wilson(passes, n, confidence)
            assert estimate[1:3] == pytest.approx(expected, abs=1e-12)
            assert 0 <= estimate.low <= estimate.value <= estimate.high <= 1


def test_exact_tests_match_scipy_and_statsmodels():
    for fixed, broken in [*itertools.product(range(9), repeat=2), (300, 20), (5100, 4900)]:
        before, after = outcomes(fixed, broken, fixed + broken + 3)
        expected = contingency_tables.mcnemar([[3, fixed], [broken, 0]], exact=True).pvalue
        assert mcnemar_p(before, after) == pytest.approx(expected, rel=1e-9, abs=0)
    before, after = np.random.default_rng(0).integers(5, size=(2, 200)) / 4
    expected = stats.binomtest(int((after > before).sum()), int((after != before).sum())).pvalue
    assert sign_test(before, after) == pytest.approx(expected)
    assert sign_test([0.3] * 20, [0.1 + 0.2] * 20) == 1


def test_holm_and_kappa_match_statsmodels():
    random = np.random.default_rng(0)
    for size in 1, 2, 10, 55:
        p_values = (random.random(size) ** 4).round(3)
        assert holm(p_values) == pytest.approx(multitest.multipletests(p_values, method="holm")[1])
    for labels in 2, 3, 6:
        a = random.integers(labels, size=80)
        b = np.where(random.random(80) < 0.6, a, random.integers(labels - 1, size=80))
        table = inter_rater.to_table(np.column_stack([a, b]))[0]
        assert cohen_kappa(a, b) == pytest.approx(inter_rater.cohens_kappa(table).kappa)
    assert cohen_kappa(["pass", "fail"], ["fail", "pass"]) == -1


def scipy_interval(samples, statistic, paired=True):
    options = {"method": "percentile", "n_resamples": 10_000, "paired": paired, "rng": 1}
    result = stats.bootstrap(samples, statistic, **options)
    return pytest.approx(tuple(result.confidence_interval), abs=0.2 * result.standard_error)


@pytest.mark.parametrize("levels", [2, 5, 10**6])
def test_paired_bootstrap_matches_scipy(levels):
    before, after = np.random.default_rng(0).integers(levels, size=(2, 799)) / (levels - 1)
    estimate = paired_bootstrap(before, after)
    assert (estimate.value, estimate.n) == (pytest.approx((after - before).mean()), 799)
    assert estimate[1:3] == scipy_interval((before, after), lambda a, b, axis: (b - a).mean(axis))


@pytest.mark.parametrize(("families", "largest"), [(25, 40), (400, 3)])
def test_clustered_bootstrap_matches_scipy_on_unequal_clusters(families, largest):
    random = np.random.default_rng(0)
    sizes = random.integers(1, largest + 1, families)
    family = np.repeat(np.arange(families), sizes)
    passed = random.random(len(family)) < random.beta(0.5, 0.5, families)[family]
    estimate = bootstrap_mean(passed, [f"family-{number}" for number in family])
    totals = np.bincount(family, passed)
    assert estimate.value == pytest.approx(passed.mean())
    assert estimate[1:3] == scipy_interval(
        (totals, sizes), lambda t, s, axis: t.sum(axis) / s.sum(axis)
    )


def test_balanced_mean_matches_scipy():
    random = np.random.default_rng(0)
    large, small = random.random(200), random.random(20) / 2
    estimate = balanced_mean([*large, *small], ["large"] * 200 + ["small"] * 20)
    assert estimate.value == pytest.approx((large.mean() + small.mean()) / 2)
    assert estimate[1:3] == scipy_interval(
        (large, small), lambda a, b, axis: (a.mean(axis) + b.mean(axis)) / 2, paired=False
    )


def test_intervals_depend_on_the_seed_but_not_on_task_order():
    random = np.random.default_rng(0)
    values, family, order = random.random(60), np.arange(60) % 9, random.permutation(60)
    assert bootstrap_mean(values)[1:] == bootstrap_mean(values[order])[1:]
    assert bootstrap_mean(values, family)[1:] == bootstrap_mean(values[order], family[order])[1:]
    assert bootstrap_mean(values, seed=1) != bootstrap_mean(values, seed=2)


@pytest.mark.parametrize(("levels", "resamples"), [(2, 10_000), (10**9, 200)])
def test_memory_is_bounded_at_100_000_tasks(levels, resamples):
    before, after = np.random.default_rng(0).integers(levels, size=(2, 100_000))
    tracemalloc.start()
    paired_bootstrap(before, after, resamples=resamples)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 40e6


@pytest.mark.filterwarnings("error")
def test_degenerate_inputs_have_defined_results():
    unknown = {"value": None, "low": None, "high": None, "n": 0}
    for estimate in bootstrap_mean([]), bootstrap_mean([], []), balanced_mean([], []):
        assert estimate.to_dict() == unknown
    assert wilson(0, 0).to_dict() == unknown | {"low": 0, "high": 1}
    assert bootstrap_mean([0.5]).to_dict() == unknown | {"value": 0.5, "n": 1}
    assert bootstrap_mean([0, 1], ["a", "a"]).to_dict() == unknown | {"value": 0.5, "n": 2}
    assert bootstrap_mean([0.1] * 7) == (0.1, 0.1, 0.1, 7)
    assert paired_bootstrap([True, False], [True, False]) == (0, 0, 0, 2)
    assert mcnemar_p([], []) == mcnemar_p([1, 0], [1, 0]) == sign_test([], []) == 1
    assert holm([]) == []
    assert pass_hat([], [], 2).shape == avg_at([], [], 2).shape == (0,)
    assert learnable_band([], []).n == 0
    assert math.isnan(cohen_kappa([], []))
    assert math.isnan(cohen_kappa("aaa", "aaa"))


@pytest.mark.parametrize(
    ("function", "arguments", "complaint"),
    [
        (wilson, (5, 4), "5 successes in 4"),
        (wilson, (1, 4, 95), "confidence"),
        (pass_hat, ([0.5], [1], 1), "whole numbers"),
        (pass_at, ([1], [1], 0), "at least 1"),
        (bootstrap_mean, ([1, math.nan],), "1 of 2 scores are missing"),
        (bootstrap_mean, ([1, 0], ["a"]), "a label for each"),
        (bootstrap_mean, ([1, 0], None, 0, 0), "resamples"),
        (bootstrap_mean, ([[1, 0]],), "one score per task"),
        (paired_bootstrap, ([1], [1, 0]), "cannot pair"),
        (mcnemar_p, ([0.5], [1]), "pass/fail"),
        (holm, ([1.5],), "between 0 and 1"),
        (cohen_kappa, ("ab", "a"), "cannot pair"),
        (cohen_kappa, ([1.0, math.nan], [1.0, 0.0]), "missing"),
    ],
)
def test_bad_input_is_refused(function, arguments, complaint):
    with pytest.raises(ValueError, match=complaint):
        function(*arguments)
