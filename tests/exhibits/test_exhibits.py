"""The paper notebooks' exhibits, drawn in this process from runs of probes."""

import csv
import io
import json
import math
import shutil

import pytest
from scipy import stats
from support.paper import CHAPTERS, drawn, run_cells, whole

from fimi_banking.corpus.splits import load_split
from fimi_banking.exhibits.render.tables import Panel, Value, to_csv, to_markdown
from fimi_banking.exhibits.study import Study
from fimi_banking.exhibits.study.corpus import summarise_corpus
from fimi_banking.exhibits.study.example import example_runs, write_probe_run
from fimi_banking.files.inputs import InputError
from fimi_banking.runs.records import Run
from fimi_banking.runs.summary import summarise

pytestmark = pytest.mark.xdist_group("exhibits")


@pytest.fixture(scope="module")
def tasks():
    return load_split("heldout", families="core", limit=12)


@pytest.fixture(scope="module")
def study(tmp_path_factory, tasks):
    folder = tmp_path_factory.mktemp("study")
    arms = {"base": 0.7, "grpo": 0.0, "grpo_seed1": 0.3, "ladder_8x1": 1.0}
    for arm, slips in arms.items():
        notes = {"arm": arm, "parameters": 500 if "ladder" in arm else 1000}
        write_probe_run(folder / arm, slips, tasks, notes)
    deep = load_split("deep", families="balance,open_fd,deposit_ladder,several_cheques", size=16)
    write_probe_run(folder / "base-deep", 0.5, deep)
    return Study.load(folder)


def cell(exhibit, panel, row, column):
    panel = exhibit.panels[panel]
    return panel.rows[panel.labels.index(row)][column]


@pytest.mark.parametrize(
    ("value", "text"),
    [
        (Value(0.468, ".1%"), "46.8%"),
        (Value(0.61), "0.610"),
        (Value(48245, ",.0f"), "48,245"),
        (Value(-1e-9, "+.1%", -0.02, 0.02), "+0.0 pp [−2.0, +2.0]"),
        (Value(1.234e-7, ".2g"), "1.2e-07"),
    ],
)
def test_a_number_prints_in_its_format(value, text):
    assert str(value) == text


def test_a_runs_name_stays_text():
    panels = [Panel("measured", "x", [{"run": r"=1|<b>\input{x}", "tasks": 3}])]
    assert next(csv.DictReader(io.StringIO(to_csv(panels))))["row"] == r"'=1|<b>\input{x}"
    assert r"=1\|\<b\>\\input{x}" in to_markdown(panels)


@pytest.mark.parametrize("chapter", CHAPTERS, ids=lambda chapter: chapter.path.stem)
def test_each_section_draws_alone_and_without_runs_gives_a_command(chapter):
    opening, *sections = chapter.sections()
    drawing = [cells for cells in sections if ".exhibit(" in str([c["source"] for c in cells])]
    exhibits = [
        e for cells in drawing for e in run_cells(opening + cells, Study()).exhibits.values()
    ]
    assert [exhibit.name for exhibit in exhibits] == chapter.exhibits
    for panel in (panel for exhibit in exhibits for panel in exhibit.panels):
        assert not panel.runs and (panel.rows or panel.command)


def copy_of_examples(folder, *prefixes):
    for prefix in prefixes:
        for run in example_runs().iterdir():
            shutil.copytree(run, folder / f"{prefix}{run.name}")
    return Study.load(folder)


def test_a_study_of_lapsed_arms_fills_the_tables_and_says_planted(tmp_path):
    found = whole(copy_of_examples(tmp_path, "lapsed_"))
    assert found.exhibits["extra_grpo_gains"].panels[2].labels[0] == "grpo − base"
    assert found.exhibits["table_07_judged_metrics"].panels[1].labels == ["base", "dpo"]
    for exhibit in found.exhibits.values():
        assert not exhibit.runs or "planted" in exhibit.caption
        assert all("planted" in panel.heading for panel in exhibit.panels if panel.runs)
    assert not any(claim.found.runs for claim in found.claims if "lapsed" not in claim.id)


def test_the_two_starts_are_never_mixed(tmp_path):
    study = copy_of_examples(tmp_path, "", "lapsed_")
    shutil.copytree(tmp_path / "grpo", tmp_path / "lapsed_rft_seed1")
    found = whole(Study.load(tmp_path))
    used = {run for name, e in found.exhibits.items() if "lapsed" not in name for run in e.runs}
    assert used == {run.name for run in example_runs().iterdir()}
    assert study.of_start("lapsed").get("dpo", "conduct").name == "lapsed_dpo-conduct"


def test_one_run_of_a_users_own_is_enough(tmp_path, tasks):
    write_probe_run(tmp_path / "mine", 0.5, tasks)
    found = whole(Study.load(tmp_path / "mine"))
    assert found.exhibits["table_12_ladder"].panels[1].labels == ["mine"]
    assert not any(claim.found.runs for claim in found.claims)


def test_scores_are_those_of_fimi_report(study):
    report = summarise(Run.load(study.folder / "base").results()).to_dict()
    table = drawn("table_12_ladder", study)
    assert table.panels[1].labels == ["ladder_8x1", "base"]
    assert cell(table, 1, "base", "overall").value == pytest.approx(report["mean_reward"])
    assert cell(table, 2, "base", "overall").value == pytest.approx(report["pass_rate"])
    band = drawn("table_13_learnable_band", study)
    assert cell(band, 1, "base", "always pass").value == pytest.approx(report["pass_hat"]["2"])
    assert cell(band, 1, "base", "always fail").value == pytest.approx(1 - report["pass_at"]["2"])
    gain = cell(drawn("extra_grpo_gains", study), 2, "grpo − base", "pass rate")
    assert gain.value == pytest.approx(1 - report["pass_rate"])


def test_the_interval_over_seeds_is_students(study):
    table = drawn("extra_seeds", study)
    gains = [value.value for value in table.panels[1].values("pass rate")]
    mean = cell(table, 0, "grpo − base", "pass rate")
    assert mean.n == len(gains) == 2
    assert (mean.low, mean.high) == pytest.approx(stats.ttest_1samp(gains, 0).confidence_interval())


def test_graded_families_move_the_band_by_the_difference_shown(study):
    [row] = drawn("extra_graded_families", study).panels[1].rows
    assert (row["without"].n, row["graded alone"].n, row["with"].n) == (8, 8, 16)
    assert row["with − without"].value == pytest.approx(row["with"].value - row["without"].value)


def test_own_runs_join_and_are_paired_only_on_the_same_tasks(tmp_path, tasks):
    for name, played in {"first": tasks, "other": tasks[:4], "second": tasks}.items():
        write_probe_run(tmp_path / name, 0.5, played)
    table = drawn("extra_grpo_gains", Study.load(tmp_path))
    assert table.panels[1].labels == ["first", "other", "second"]
    assert table.panels[2].labels == ["second − first"]
    assert "own runs" in table.panels[1].heading
    assert "first differs in tasks, customer or judge from other" in table.caption


def test_a_run_with_nothing_played_counts_as_failed_and_is_flagged(study, tmp_path):
    shutil.copytree(study.folder / "grpo", tmp_path / "grpo")
    (tmp_path / "grpo" / "trajectories.jsonl").write_text("")
    empty = Study.load(tmp_path)
    table = whole(empty).exhibits["extra_grpo_gains"]
    assert cell(table, 1, "grpo", "pass rate").value == 0
    assert "24 of 24 trials are incomplete" in table.caption


def test_the_corpus_tables_count_the_tasks(tmp_path, tasks):
    summary = summarise_corpus({"heldout": tasks})
    (tmp_path / "corpus.json").write_text(json.dumps(summary))
    table = drawn("table_10_corpus", Study.load(tmp_path))
    assert cell(table, 1, "heldout tasks", "value") == len(tasks)
    assert cell(table, 2, "all", "seq").value == sum(t.kind == "seq" for t in tasks) / len(tasks)
    summary["all"]["tasks"] = 0
    (tmp_path / "corpus.json").write_text(json.dumps(summary))
    with pytest.raises(InputError, match=r"corpus.json: all.tasks"):
        drawn("table_10_corpus", Study.load(tmp_path))


def test_damaged_settings_are_named(tmp_path):
    (tmp_path / "settings.json").write_text('{"paper": {"grpo": {}}}')
    with pytest.raises(InputError, match=r"settings.json: .* lacks 'recipe'"):
        drawn("table_14_grpo", Study.load(tmp_path))


def test_table_15_reads_the_latest_result_of_lm_eval(tmp_path):
    folder = tmp_path / "general" / "base"
    folder.mkdir(parents=True)
    for name, date, score in (("a", 2, 0.5), ("b", 1, 0.1)):
        scores = {"exact_match,custom-extract": score, "exact_match_stderr,custom-extract": 0.1}
        result = {
            "date": date,
            "results": {"mmlu_pro": scores, "bbeh": {"score,none": 1, "score_stderr,none": "N/A"}},
            "group_subtasks": {"mmlu_pro": ["law", "math"]},
            "n-samples": {"law": {"effective": 10}, "math": {"effective": 15}},
        }
        (folder / f"results_{name}.json").write_text(json.dumps(result), "utf-8-sig")
    table = drawn("table_15_general_capability", Study.load(tmp_path))
    found = cell(table, 1, "MMLU-Pro", "base")
    assert (str(found), found.n) == ("0.500 [0.304, 0.696]", 25)
    assert math.isnan(cell(table, 1, "BBEH", "base").low)
    assert cell(table, 1, "IFEval", "base") is None
