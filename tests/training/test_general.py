"""Table 15's notebook, with the real harness on a local task: repeat an account number."""

import json
import shutil

import pytest

from fimi_banking.exhibits.study.general import read_general
from fimi_banking.files.inputs import InputError
from fimi_banking.pipeline.general import measure_general
from fimi_banking.pipeline.notebooks import execute
from fimi_banking.pipeline.workspace import Workspace
from fimi_banking.settings.locations import notebooks
from fimi_banking.settings.profiles import load_profile
from fimi_banking.training import general_benchmarks
from fimi_banking.training.models.checkpoints import load_tokenizer
from fimi_banking.training.models.pocket import pocket_model


def define_task(folder):
    folder.mkdir()
    questions = folder / "questions.jsonl"
    questions.write_text("".join(f'{{"id": "SB{4721 + 1303 * n}"}}\n' for n in range(8)))
    task = {
        "task": "gpqa_diamond_cot_zeroshot",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(questions)}},
        "test_split": "test",
        "output_type": "generate_until",
        "doc_to_text": "id",
        "doc_to_target": "id",
        "generation_kwargs": {"until": [], "do_sample": False},
        "filter_list": [{"name": "flexible-extract", "filter": [{"function": "take_first"}]}],
        "metric_list": [{"metric": "exact_match"}],
    }
    (folder / "task.yaml").write_text(json.dumps(task))
    return folder


def test_base_and_trained_models_are_scored_once(trained_checkpoint, tmp_path, monkeypatch):
    tokenizer = load_tokenizer(trained_checkpoint)
    tokenizer.save_pretrained(tmp_path / "student")
    pocket_model(tokenizer, 32, 1).save_pretrained(tmp_path / "student")
    settings = [f"student.model={tmp_path / 'student'}", "study.supervised_start=false"]
    workspace = Workspace.create(tmp_path / "study", load_profile("smoke", settings))
    shutil.copytree(trained_checkpoint.with_name("drills"), workspace.model("grpo"))
    own = workspace.runs / "general" / "grpo" / "results_bbeh.json"
    own.parent.mkdir(parents=True)
    own.write_text('{"results": {"bbeh": {"score,none": 0.25}}}')
    tasks = define_task(tmp_path / "tasks")

    for name, value in {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path / "cache")}.items():
        monkeypatch.setenv(name, value)
    parameters = {"out": workspace.folder, "definitions": tasks}
    execute(notebooks("experiments") / "general.ipynb", tmp_path / "done.ipynb", parameters, 1)

    scores = read_general(workspace.runs)
    before, after = (scores[name]["GPQA-Diamond"] for name in ("base", "grpo"))
    assert (before.value, after.n, scores["grpo"]["BBEH"].value) == (0, 8, 0.25)
    assert after.value >= 0.75
    assert all(str(tmp_path) not in path.read_text() for path in workspace.runs.rglob("*.json"))

    monkeypatch.setattr(general_benchmarks, "simple_evaluate", None)  # Nothing is left to score.
    assert "BBEH" in measure_general(workspace, definitions=tasks)
    with pytest.raises(InputError, match="another model, limit or backend"):
        measure_general(workspace, definitions=tasks, limit=2)
