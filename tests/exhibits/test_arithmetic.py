"""What we recompute from the papers' printed figures."""

import pytest
from scipy.stats import binomtest
from support.paper import drawn, section

from fimi_banking.exhibits.claims import recount
from fimi_banking.exhibits.study import Study
from fimi_banking.exhibits.study.published import axis_titles, printed


def checks():
    return section("extra_arithmetic", Study()).names["checks"]


def misfits():
    return {(check.subject, check.printed) for check in checks() if not check.fits}


KNOWN = {("MiniMax M3", "47"), ("DeepSeek-V4-Pro-0813, low", "54.8")}


def test_only_the_known_figures_do_not_fit():
    assert misfits() == KNOWN
    [bound] = (c for c in checks() if c.subject == "DeepSeek-V4-Pro-0813, low")
    assert bound.recomputed == "54.746"


@pytest.mark.parametrize(
    ("table", "column", "slip"),
    [
        ("fimi_table07", "avg_at_3_pct", "59"),
        ("fimi_table12", "edge", "0.462"),
        ("fimi_table13", "learnable_pct", "23.5"),
        ("fimi_table17", "decode_pflop", "0.0044"),
        ("indicbankbench_leaderboard", "strict_n", "466"),
        ("indicbankbench_gate_counts", "first_failures", "385"),
        ("indicbankbench_pairwise", "mcnemar_p", "0.010"),
    ],
)
def test_a_slip_in_a_table_is_caught(monkeypatch, table, column, slip):
    monkeypatch.setitem(printed(table)[0], column, slip)
    assert misfits() > KNOWN


def test_both_papers_list_the_axes_in_one_order():
    # FiMI Banking's percentages for E4B are the second paper's counts, axis by axis.
    counts, theirs = recount.table_9_counts("E4B"), recount.strict_by_axis()["Gemma 4 E4B IT"]
    assert ((counts["least"] <= theirs) & (theirs <= counts["most"])).all()
    for axis, title in axis_titles().items():
        assert title.lower().replace("-", " ").replace("/", " ").split()[0] in axis


def test_the_leaderboard_recomputes():
    theirs, ours, *_ = drawn("indic_leaderboard", Study()).panels
    assert [str(row["pass^3"]) for row in ours.rows[::10]] == [
        "58.2% [54.7, 61.6]",
        "43.7% [40.3, 47.1]",
    ]
    for column in theirs.columns[1:]:
        for a, b in zip(theirs.values(column), ours.values(column), strict=True):
            assert a.value == pytest.approx(b.value, abs=0.0005)
    counts = recount.strict_by_axis()["Grok 4.6"][:12] / recount.axis_sizes()[:12]
    assert ours.rows[1]["task axes equal"].value == pytest.approx(counts.mean())


def test_disagreements_solved_from_p_give_the_printed_intervals():
    theirs, ours, *_ = drawn("indic_pairwise", Study()).panels
    solved = [(a, b) for a, b in zip(theirs.rows, ours.rows, strict=True) if b["disagreements"]]
    assert len(solved) == 8
    for a, b in solved:
        assert b["difference"][2:4] == pytest.approx(a["difference"][2:4], abs=0.0015)
        count, net = int(b["disagreements"]), round(b["difference"].value * 799)
        assert binomtest((count + net) // 2, count).pvalue == pytest.approx(a["p"].value, abs=5e-4)


def test_limits_on_mcnemars_p():
    assert (recount.least_p(0), recount.least_p(-5)) == (1, binomtest(0, 5).pvalue)
    limit = recount.most_disagreements(28, 799)
    at, beyond = (binomtest((n + 28) // 2, n).pvalue for n in (limit, limit + 2))
    assert at < 0.05 <= beyond
    assert recount.most_disagreements(5, 799) == 0
