"""`fimi bench` does its work right and judges it right. No test here depends on a timing."""

import json
from dataclasses import replace

import pytest

from fimi_banking.speed import bootstrap, episodes, suite
from fimi_banking.speed.measurements import Figure, Line


def figures(report, line):
    return {figure["name"]: figure for figure in report["lines"][line]["figures"]}


def test_every_line_is_measured_and_its_outputs_are_right(fimi):
    outcome = fimi("bench", "--scale", 0.005, "--json")
    assert outcome.status == 0, outcome.out + outcome.err
    report = json.loads(outcome.out)
    assert list(report["lines"]) + list(report["skipped"]) == list(suite.LINES)
    assert (report["missed"], list(report["skipped"])) == ([], ["shared_prefix"])
    judged = {
        line: [(name, f["value"]) for name, f in figures(report, line).items() if f["holds"]]
        for line in report["lines"]
    }
    assert judged == {
        "in_process": [("episodes with full rewards", 45)],
        "over_http": [("episodes with full rewards", 5)],
        "in_flight": [("episodes with full rewards", 8)],
        "bootstrap": [("intervals equal within sampling error", 1)],
        "long_run": [("episodes reported", 500)],
        "start_up": [],
        "rollouts": [("identical episodes", 1)],
    }
    assert figures(report, "long_run")["episodes left to resume"]["value"] == 5
    assert "pocket student" in report["lines"]["rollouts"]["work"]


def test_rollouts_use_and_name_a_given_checkpoint(fimi, tmp_path):
    from fimi_banking.training.models.toys import toy_model, toy_tokenizer

    tokenizer = toy_tokenizer("brief")
    for part in (tokenizer, toy_model(tokenizer)):
        part.save_pretrained(tmp_path)
    outcome = fimi("bench", "--only", "Rollouts", "--scale", 0.005, "--model", tmp_path)
    assert outcome.status == 0, outcome.err
    assert f"greedy episodes of {tmp_path}" in outcome.out


@pytest.mark.parametrize(
    ("figure", "scale", "status"),
    [
        (Figure("speed-up", 20, at_least=20), 1, 0),
        (Figure("speed-up", 19.9, at_least=20), 1, 1),
        (Figure("speed-up", float("nan"), at_least=20), 1, 1),
        (Figure("memory", 1001, at_most=1000), 1, 1),
        (Figure("memory", 1001, at_most=1000), 0.5, 0),
        (Figure.all_of("same outputs", 3, 4), 0.5, 1),
    ],
)
def test_a_miss_is_shown_and_sets_the_exit_status(fimi, monkeypatch, figure, scale, status):
    monkeypatch.setitem(suite.LINES, "bootstrap", lambda scale: Line("work", [figure]))
    outcome = fimi("bench", "--only", "bootstrap", "--scale", scale)
    assert (outcome.status, "MISSED" in outcome.out) == (status, bool(status))


def test_a_wrong_interval_does_not_hold(monkeypatch):
    right = bootstrap.paired_bootstrap
    monkeypatch.setattr(
        bootstrap, "paired_bootstrap", lambda a, b, **_: right(a, b, confidence=0.9)
    )
    assert suite.bench("bootstrap", 0.01).missed == ["bootstrap"]


def test_an_episode_that_is_cut_short_does_not_hold(monkeypatch):
    right = episodes.play_steps
    monkeypatch.setattr(episodes, "play_steps", lambda task: right(replace(task, reference=())))
    assert suite.bench("in_process", 0.001).missed == ["in_process"]


def test_without_torch_rollouts_are_skipped_in_the_open(monkeypatch):
    monkeypatch.setattr(suite, "find_spec", lambda name: None)
    monkeypatch.setattr(suite, "LINES", {"rollouts": suite.rollouts})
    assert "Skipped rollouts: it needs the `train` extra" in str(suite.bench())


def test_a_model_that_cannot_be_had_skips_its_line_and_ci_never_downloads(monkeypatch):
    def offline(model, *, local_files_only, **_):
        asked.append(local_files_only)
        raise OSError

    asked = []
    monkeypatch.setenv("CI", "true")
    monkeypatch.setattr("huggingface_hub.snapshot_download", offline)
    monkeypatch.setattr(suite, "LINES", {"shared_prefix": suite.shared_prefix})
    assert f"Skipped shared_prefix: {suite.PRETRAINED} cannot be downloaded" in str(suite.bench())
    assert asked == [True]


def test_the_shared_prefix_line_compares_turns_with_generate(tmp_path):
    from fimi_banking.training.models.toys import toy_model, toy_tokenizer

    tokenizer = toy_tokenizer()
    for part in (tokenizer, toy_model(tokenizer, "granite", max_position_embeddings=20_000)):
        part.save_pretrained(tmp_path)
    figures = {figure.name: figure for figure in suite.shared_prefix(0.05, tmp_path).figures}
    assert figures["identical turns"].value == 1
    assert figures["prompt tokens per turn"].value > 5000


def test_an_interruption_keeps_the_lines_measured_so_far(fimi, monkeypatch):
    def interrupted(scale):
        raise KeyboardInterrupt

    monkeypatch.setitem(suite.LINES, "start_up", interrupted)
    outcome = fimi("bench", "--only", "bootstrap,start_up", "--scale", 0.01)
    assert outcome.status == 130 and "scipy.stats.bootstrap" in outcome.err


def test_the_help_names_every_line(fimi):
    shown = fimi("bench", "--help").out
    assert [name for name in suite.LINES if name not in shown] == []


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["--only", "bootstrp"], "did you mean 'bootstrap'"),
        (["--scale", "0"], "from 0.001 to 1"),
        (["--model", "no/such/folder"], "not a model folder"),
        (["--only", "start_up", "--model", "."], "only the line `rollouts`"),
    ],
)
def test_bad_input_gets_one_line_before_any_work(fimi, words, cause):
    outcome = fimi("bench", *words)
    assert (outcome.status, outcome.out, outcome.err.count("\n")) == (2, "", 1)
    assert cause in outcome.err
