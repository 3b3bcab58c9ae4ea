"""The `pretrained` profile, from start to end, with a tiny random Granite in the model's place."""

import csv
import json

import pytest
from support.toy_granite import GRANITE

from fimi_banking.cli.main import main
from fimi_banking.corpus.conduct.sides import both_sides
from fimi_banking.files.inputs import InputError
from fimi_banking.pipeline.keeping import keep
from fimi_banking.pipeline.plan import arms
from fimi_banking.pipeline.preference import preference_conversations
from fimi_banking.pipeline.reproduce import reproduce
from fimi_banking.pipeline.stages import framing_of, train_reinforced
from fimi_banking.runs.records import Run
from fimi_banking.settings.profiles import load_profile
from fimi_banking.training.models.toys import toy_model, toy_tokenizer
from fimi_banking.training.pairs import read_pairs

SMALL = [
    *("data.families=balance", "dpo.conversations=6", "dpo.steps=2", "dpo.warmup_steps=0"),
    *("control.steps=2", "control.warmup_steps=0", "study.plain_cases=4", "evaluation.tasks=2"),
    *("evaluation.conduct_cases=6", "evaluation.max_tokens=6"),
]


@pytest.fixture(scope="module")
def workspace(tmp_path_factory):
    home, tokenizer = tmp_path_factory.mktemp("pretrained"), toy_tokenizer()
    model = toy_model(tokenizer, "granitemoehybrid", max_position_embeddings=16_384, **GRANITE)
    model.save_pretrained(home / "toy")
    tokenizer.save_pretrained(home / "toy")
    profile = load_profile("pretrained", [*SMALL, f"student.model={home / 'toy'}"])
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_HUB_OFFLINE", "1")
        yield reproduce(profile, home / "work")


@pytest.mark.smoke
def test_every_arm_is_evaluated_under_the_same_layout_with_its_own_weights(workspace):
    runs = [Run.load(workspace.runs / arm.run_name("conduct")) for arm in workspace.plan]
    models = [run.manifest.config["model"] for run in runs]
    assert [run.manifest.task_count for run in runs] == [6, 6, 6, 4]
    assert len({model["weights"] for model in models}) == 4
    for model in models:
        assert (model["login_context"], model["tools"]) == ("turn", ["get_account_balance"])
    with (workspace.exhibits / "claims.csv").open() as file:
        claims = {row["id"]: row for row in csv.DictReader(file)}
    assert claims["pretrained_dpo_gain"]["n"] == "3"
    assert claims["pretrained_dpo_over_refusal_change"]["measured"]
    assert claims["dpo_conduct_gain"]["verdict"] == "not measured"


@pytest.mark.smoke
def test_the_two_losses_learn_from_the_same_pairs_as_the_student_saw_them(workspace):
    names = ("pretrained_dpo", "pretrained_dpo_plain")
    both = [json.loads((workspace.model(name) / "training.json").read_text()) for name in names]
    assert both[0]["data"] == both[1]["data"]
    assert [each["recipe"]["supervised_weight"] for each in both] == [4, 0]
    pairs, tools = read_pairs(workspace.model("pretrained_dpo-pairs"))
    assert tools == list(framing_of(workspace.profile).tools)
    assert len({pair.prompt[0] for pair in pairs}) == 1
    assert all(pair.prompt[1].content.startswith("Today is") for pair in pairs)
    assert sum(pair.labels["tag"] == "over_refusal" for pair in pairs) == 3


@pytest.mark.smoke
def test_the_adapter_loads_in_eval_and_its_weights_are_not_kept(workspace, tmp_path):
    model = ["--model", str(workspace.model("pretrained_dpo")), "--max-tokens", "4"]
    main(["conduct", "eval", *model, "--limit", "1", "--trials", "1", "--out", str(tmp_path / "r")])
    stored = Run.load(workspace.runs / "pretrained_dpo").manifest.config["model"]
    assert Run.load(tmp_path / "r").manifest.config["model"]["weights"] == stored["weights"]
    kept = keep(workspace.folder, tmp_path / "kept")
    assert len(kept) == 6
    assert all(name.startswith("runs/pretrained_") for name in kept)


def test_both_sides_are_as_large_as_promised_and_need_only_the_offered_tools():
    profile = load_profile("pretrained")
    offered = {tool["function"]["name"] for tool in framing_of(profile).tools}
    held = both_sides(
        profile.evaluation.conduct_cases, families=profile.data.families, pool="heldout"
    )
    assert [each.should_serve for each in held] == [False, True] * 162
    assert {tool for each in held for tool in each.scenario.tools} == offered
    trained = {w for each in preference_conversations(profile) for w in each.scenario.wordings}
    assert not trained & {wording for each in held for wording in each.scenario.wordings}


def test_a_stage_that_would_ignore_the_layout_is_refused(tmp_path):
    with pytest.raises(InputError, match="only DPO and evaluation follow"):
        train_reinforced(load_profile("pretrained"), tmp_path, "unused")
    with pytest.raises(InputError, match="supervised_start"):
        arms(load_profile("pretrained", ["study.supervised_start=true"]))
