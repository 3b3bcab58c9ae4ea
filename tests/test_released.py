"""What release 98e8e77 stored still opens whole, and the names that its manual shows import."""

import json
import pkgutil
import shutil
from pathlib import Path

import pytest

from fimi_banking.benchmarks.indic.results import load_results
from fimi_banking.chat.replay import FunctionModel
from fimi_banking.corpus.conduct.conversations import conversations
from fimi_banking.corpus.splits import load_split
from fimi_banking.files.inputs import InputError
from fimi_banking.pipeline.workspace import Workspace
from fimi_banking.runs.records import Run
from fimi_banking.runs.scoring import task_of
from fimi_banking.settings.recipes import GrpoRecipe

DATA = Path(__file__).parent / "data"


@pytest.fixture
def v1(tmp_path):
    return shutil.copytree(DATA / "v1", tmp_path / "v1")


def lines(path):
    return path.read_text(encoding="utf-8").splitlines()


def edit(path, change):
    data = json.loads(path.read_text())
    change(data)
    path.write_text(json.dumps(data))


def test_every_released_name_imports():
    names = lines(DATA / "released-names.txt")
    assert len([pkgutil.resolve_name(name) for name in names]) == 79


@pytest.mark.parametrize(("name", "incomplete"), [("bank", 0), ("unfinished", 7), ("conduct", 0)])
def test_a_run_opens_whole(v1, fimi, name, incomplete):
    played = [t.trajectory.to_dict() for t in Run.load(v1 / name).trials() if t.trajectory]
    stored = list(map(json.loads, lines(v1 / name / "trajectories.jsonl")))
    assert len(played) == len(stored)
    assert all(json.loads(json.dumps(trajectory)) in stored for trajectory in played)
    assert json.loads(fimi("report", v1 / name, "--json").out)["incomplete"] == incomplete


@pytest.mark.parametrize("name", ["bank", "conduct"])
def test_a_packed_run_holds_what_it_was_packed_from(v1, name):
    packed, plain = Run.load(v1 / "packed" / name), Run.load(v1 / name)
    assert packed.packed and list(packed.trials()) == list(plain.trials()) != []


def test_stored_tasks_are_todays_tasks_to_the_byte(v1):
    read = [task_of(trial) for trial in Run.load(v1 / "bank").trials() if trial.number == 0]
    assert read == load_split("validation", limit=6)
    assert [task.to_json() for task in read] == lines(v1 / "bank" / "tasks.jsonl")


def test_a_conduct_run_keeps_its_verdicts(v1):
    assert load_results(v1 / "conduct").frame["passed"].tolist() == [True] * 4


def test_a_workspace_keeps_its_settings_and_takes_the_default_of_a_newer_one(v1):
    path = v1 / "workspace" / "profile.json"
    stored, profile = json.loads(path.read_text()), Workspace.open(path.parent).profile
    assert stored["settings"].items() <= profile.flat().items()
    edit(path, lambda data: data["settings"].pop("grpo.entropy_bonus"))
    for key, value in (("grpo.reward", "guarded"), ("grpo.entropy_bonus", 0.5)):
        with pytest.raises(InputError, match=key):
            Workspace.create(path.parent, profile.with_settings({key: value}))
    assert Workspace.create(path.parent, profile).profile.grpo.reward == "strict"


def test_pairs_open_and_are_reused(v1):
    from fimi_banking.training.pair_mining.chosen import Reference
    from fimi_banking.training.pair_mining.mining import build_pairs
    from fimi_banking.training.pairs import read_pairs

    refuser, stored = FunctionModel(None, "refuser"), (v1 / "pairs" / "report.json").read_text()
    report = build_pairs(conversations(2, families="core"), refuser, Reference(), v1 / "pairs")
    assert report == json.loads(stored)
    assert len(read_pairs(v1 / "pairs")[0]) == report["pairs"] > 0


@pytest.fixture
def train(v1):
    """Ask for the stored GRPO stage again; return it, and whether the model has its weights."""
    from fimi_banking.training.grpo import train_grpo
    from fimi_banking.training.models.checkpoints import load_checkpoint, weights_hash
    from fimi_banking.training.models.toys import toy_model, toy_tokenizer

    record, tasks = v1 / "grpo" / "training.json", load_split("validation", limit=6)
    recipe = json.loads(record.read_text())["recipe"]

    def again(**changes):
        tokenizer = toy_tokenizer("brief")
        model = toy_model(tokenizer, seed=1, hidden_size=8, intermediate_size=8, head_dim=4)
        edit(record, lambda data: data.update(starting_weights=weights_hash(model)))
        wanted = GrpoRecipe(**recipe | changes)
        stage = train_grpo(model, tokenizer, tasks[:2], tasks[2:3], wanted, record.parent)
        return stage, weights_hash(model) == weights_hash(load_checkpoint(record.parent)[0])

    return again


def test_a_finished_stage_loads_though_it_lacks_a_newer_setting(v1, train):
    edit(v1 / "grpo" / "training.json", lambda data: data["recipe"].pop("entropy_bonus"))
    stage, loaded = train()
    assert loaded and [row["step"] for row in stage.log] == [0, 1]
    for change in ({"reward": "guarded"}, {"entropy_bonus": 0.5}):
        with pytest.raises(InputError, match=next(iter(change))):
            train(**change)


def test_an_unfinished_stage_is_not_continued_by_other_code(v1, train):
    edit(v1 / "grpo" / "training.json", lambda data: data.update(finished=False))
    with pytest.raises(InputError, match=r"other code.*bank"):
        train()
