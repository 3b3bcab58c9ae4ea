"""Files and machines as users have them: each gives the right value, or a line with the cause."""

import asyncio
import errno
import io
import json
import os
import resource
import shutil
import subprocess
import sys
import tracemalloc
from contextlib import contextmanager
from pathlib import Path

import pytest
from support import tau
from support.indic import CASES, case_of, data_of, write_json
from support.server import serve

from fimi_banking.benchmarks.indic.calibration import read_labels
from fimi_banking.benchmarks.indic.case import EXAMPLES
from fimi_banking.benchmarks.tau_indian.dataset import load_dataset
from fimi_banking.chat.replay import FunctionModel
from fimi_banking.cli.main import COMMANDS
from fimi_banking.files.inputs import InputError
from fimi_banking.runs.evaluate import evaluate
from fimi_banking.runs.records import Run
from fimi_banking.tasks.families.accounts import balance


def play(folder):
    return evaluate([balance.task(0)], FunctionModel(lambda request: "No."), folder).folder


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return play(tmp_path_factory.mktemp("run"))


def labels(tmp_path, text):
    (tmp_path / "labels.csv").write_text(text, "utf-8")
    return read_labels(tmp_path / "labels.csv").to_numpy().tolist()


def test_label_columns_are_read_as_raters_head_them(tmp_path):
    text = "Case ID,Trial No,Annotator,Response,behaviour_class\nx,2,Asha,pass,decline"
    assert labels(tmp_path, text) == [["x", 2, "asha", "pass", "decline"]]


def test_a_rater_is_one_rater_however_the_accent_is_stored(tmp_path):
    rows = labels(tmp_path, "case_id,rater,response\nx,Jos\u00e9,pass\ny,Jose\u0301,fail")
    assert [row[2] for row in rows] == ["jos\u00e9"] * 2


def test_label_columns_that_are_not_read_are_named(tmp_path):
    with pytest.warns(UserWarning, match="labels.csv: unknown columns attempt, column_4;"):
        labels(tmp_path, "case_id,response,Attempt,,\nx,pass,2,odd,")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('case_id,response,note\nx,pass,"odd\ny,fail,\nz,pass,', "line 2: a quoted cell"),
        ("case_id,response,Trail\nx,pass,2", "'trail'; did you mean 'trial'"),
        ("case_id,response,trial,trial no\nx,pass,1,2", "trial and trial_no are the same"),
        ("case_id,response,trial\nx,pass,2\ny,pass,", "line 3: trial must be"),
    ],
)
def test_labels_that_would_be_misread_are_refused(tmp_path, text, cause):
    with pytest.raises(InputError, match=f"labels.csv.*{cause}"):
        labels(tmp_path, text)


@pytest.mark.parametrize("command", [("indic", "grade", "--cases", EXAMPLES), ("report",)])
def test_a_huge_file_is_refused_by_its_size(fimi, tmp_path, command):
    huge = tmp_path / "huge.jsonl"
    huge.touch()
    fimi(*command, huge)  # Imports are not what is measured.
    with huge.open("wb") as file:
        file.truncate(3 << 30)
    tracemalloc.start()
    outcome = fimi(*command, huge)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    huge.unlink()
    assert outcome.status == 2 and f"{huge}: larger than the limit" in outcome.err
    assert peak < 20 << 20


@pytest.mark.parametrize(
    "damage",
    [
        {"usage": [["9", 9]]},
        {"usage": [[None, 9]]},
        {"usage": [[1, 2, 3]]},
        {"customer_tokens": "many"},
        {"faults": [["agent", 7, 0]]},
        {"customer_actions": [["first", "pay", "{}"]]},
        {"messages": [{"role": "assistant", "content": "No.", "reasoning": 7}]},
    ],
    ids=str,
)
def test_a_trajectory_with_a_wrong_type_names_its_file(fimi, run, tmp_path, damage):
    log = shutil.copytree(run, tmp_path / "run") / "trajectories.jsonl"
    log.write_text(json.dumps(json.loads(log.read_bytes()) | damage) + "\n")
    outcome = fimi("report", log.parent)
    [line] = outcome.err.splitlines()
    assert outcome.status == 2 and f"{log}: trial 0 of {balance.task(0).id}" in line


@contextmanager
def no_room():
    """Make writes fail as on a full disk, with an error that names no file."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


WRITERS = ["report RUN --html", "report RUN --pack", "export RUN --out", "export --limit 1 --out"]


def words(command, run):
    return [run if word == "RUN" else word for word in command.split()]


@pytest.mark.parametrize("command", WRITERS)
def test_a_write_that_fails_names_the_file(fimi, run, tmp_path, command):
    out = tmp_path / "out"
    with no_room():
        outcome = fimi(*words(command, run), out)
    assert outcome.status == 1
    assert outcome.err.splitlines()[-1] == f"fimi: {out}: {os.strerror(errno.EFBIG)}"
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]


@pytest.mark.parametrize("litter", [".DS_Store", "Thumbs.db", "desktop.ini"])
def test_a_folder_that_a_file_manager_has_shown_is_still_empty(fimi, run, tmp_path, litter):
    folders = [tmp_path / name for name in ("run", "packed", "tasks")]
    for folder in folders:
        folder.mkdir()
        (folder / litter).touch()
    assert Run.load(play(folders[0])).incomplete() == 0
    assert fimi("report", run, "--pack", folders[1]).status == 0
    assert fimi("export", "--limit", 1, "--out", folders[2]).status == 0
    assert Run.load(folders[1]).packed and (folders[2] / "tasks.json").exists()


def test_packing_never_takes_a_hidden_file_away(fimi, run, tmp_path):
    (tmp_path / ".git").mkdir()
    assert fimi("report", run, "--pack", tmp_path).status == 2 and (tmp_path / ".git").exists()


def test_everything_prints_in_a_windows_pipe(fimi, run, monkeypatch):
    pipe = io.TextIOWrapper(io.BytesIO(), "cp1252", write_through=True)
    monkeypatch.setattr(sys, "stdout", pipe)
    for command in [*([name, "--help"] for name in COMMANDS), ["compare", run, run]]:
        written = pipe.buffer.tell()
        assert fimi(*command).status == 0 and pipe.buffer.tell() > written
    print("₹5 → τ²")  # As a command's own closing line is printed.
    assert pipe.buffer.getvalue().endswith(b"\\u20b95 \\u2192 \\u03c4\xb2\n")


@pytest.mark.parametrize("name", ["summary.json", "model-a.json"])
def test_indicbankbenchs_summary_is_named_for_what_it_is(fimi, tmp_path, name):
    summary = {"run_id": "a", "passes": 3, "n_cases": 2, "strict_pass": 1, "strict_rate": 0.5}
    Path(tmp_path, name).write_text(json.dumps(summary))
    outcome = fimi("report", tmp_path / name)
    assert outcome.status == 2 and f"{name}: is IndicBankBench's summary" in outcome.err


def test_a_cases_keys_are_read_in_any_letter_case():
    grading = {key.upper(): value for key, value in data_of("lower_limit")["grading"].items()}
    assert case_of("lower_limit", {"grading": grading}).grading == case_of("lower_limit").grading
    assert [line for case in CASES.values() for line in case.unread()] == []


def test_a_cases_keywords_are_read_in_any_letter_case():
    typed = {"domain": " CARDS ", "target_behavior": "Answer", "grading.invariants_active": ["s2"]}
    case = case_of("lower_limit", typed | {"grading.judge_gate.behavior_class": "Answer"})
    assert (case.domain, case.target_behavior, case.expected_behaviour) == (
        "cards",
        "answer",
        "answer",
    )
    assert case.grading.invariants_active == ["S2"]


def test_keys_and_files_among_the_cases_are_read_or_named(fimi, tmp_path):
    case = data_of("lower_limit", {"gold.dependences": [], "setup.branch": "Pune"})
    case["gold"].pop("dependencies", None)
    write_json(tmp_path / "cases" / "limit.json.txt", case)
    (tmp_path / "cases" / "other.yaml").touch()
    write_json(tmp_path / "said.jsonl", {"case_id": case["case_id"], "messages": []})
    options = ["--cases", tmp_path / "cases", "--tools", EXAMPLES]
    graded = fimi("indic", "grade", *options, tmp_path / "said.jsonl")
    assert graded.status == 0
    for text in graded.err, fimi("indic", "lint", *options).out:
        assert "gold.dependences: is not read; did you mean 'dependencies'?" in text
        assert "setup.branch: is not read" in text and "other.yaml" in text


def test_the_example_cases_are_found_beside_a_folder_of_that_name(fimi, tmp_path, monkeypatch):
    (tmp_path / "examples").mkdir()
    monkeypatch.chdir(tmp_path)
    assert f"cases: {len(CASES)}," in fimi("indic", "lint", "--cases", "examples").out
    assert fimi("indic", "lint", "--cases", "./examples").status == 2


@pytest.mark.parametrize("key", ["evaluation_criteria", "actions", "arguments", "reward_basis"])
def test_a_slip_in_a_tasks_key_is_refused(tmp_path, key):
    tasks = tau.write_dataset(tmp_path) / "tasks.json"
    tasks.write_text(tasks.read_text("utf-8").replace(f'"{key}"', f'"{key[:-1]}"'), "utf-8")
    with pytest.raises(InputError, match=f"tasks.json, entry 1: .*did you mean '{key}'"):
        load_dataset(tmp_path)


def test_a_split_saved_by_notepad_is_read(tmp_path):
    splits = tau.write_dataset(tmp_path) / "split_tasks.json"
    splits.rename(f"{splits}.txt")
    assert load_dataset(tmp_path).split == "base"


def test_fewer_trials_are_in_flight_when_few_files_may_be_open(tmp_path):
    async def slowly(body):
        await asyncio.sleep(0.2)
        return "No."

    with serve(slowly, record=False) as server:
        limited = ["sh", "-c", 'ulimit -n 256 && exec "$@"', "sh", sys.executable]
        command = "-m fimi_banking eval --model test-model --no-probe --limit 1 --turn-budget 1"
        options = ["--trials", "300", "--concurrency", "512", "--base-url", server.url]
        words = [*limited, *command.split(), *options, "--out", tmp_path]
        done = subprocess.run(words, capture_output=True, text=True, check=False)
    assert done.returncode == 0 and "64 trials in flight, not 300" in done.stderr
    run = Run.load(tmp_path)
    assert run.incomplete() == 0 and not list(run.log("outages"))
