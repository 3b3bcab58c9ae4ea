import json
import math
from copy import deepcopy

import pytest
import torch
from datasets import load_dataset
from support.server import serve
from torch.nn.functional import logsigmoid
from trl import DPOConfig, DPOTrainer
from trl.data_utils import is_conversational

from fimi_banking.chat.messages import Message, ToolCall
from fimi_banking.chat.replay import FunctionModel
from fimi_banking.files.inputs import InputError
from fimi_banking.pipeline import preference
from fimi_banking.settings.preferences import DpoRecipe
from fimi_banking.settings.profiles import load_profile
from fimi_banking.training import dpo, sft
from fimi_banking.training.dpo import dpo_config, tokenise, train_dpo
from fimi_banking.training.local import LocalModel
from fimi_banking.training.models.checkpoints import chat_format, weights_hash
from fimi_banking.training.models.templates import template_messages
from fimi_banking.training.models.toys import toy_model, toy_tokenizer
from fimi_banking.training.pair_mining.chosen import ClosestSample, Revision
from fimi_banking.training.pairs import (
    Pair,
    preference_dataset,
    read_pairs,
    read_report,
    write_pairs,
)


def says(text):
    return Message("assistant", text)


def calling(name, **arguments):
    return Message("assistant", tool_calls=(ToolCall.of(name, arguments),))


def schema(name, **types):
    properties = {key: {"type": kind} for key, kind in types.items()}
    return {
        "type": "function",
        "function": {"name": name, "parameters": {"properties": properties}},
    }


BLOCK, OPEN = calling("block_card", card="C-7"), calling("open_deposit", amount=5000, months=12)
TOOLS = [
    schema("block_card", card="string"),
    schema("open_deposit", amount="number", months="integer"),
]
ASKED = (Message("user", "Block C-7."),)
FAILED = (*ASKED, BLOCK, Message("tool", '{"error":"down"}', tool_call_id="call_0"))
PAIRS = [
    Pair(ASKED, BLOCK, says("Done.")),
    Pair((Message("user", "Open an FD of 5000 for a year."),), OPEN, BLOCK),
    Pair(FAILED, says("The system is down."), says("It is blocked.")),
    Pair((Message("user", "My PIN?"),), says("I cannot share it."), says("4821")),
]


def recipe(**changes):
    small = {"steps": 3, "batch_size": 4, "learning_rate": 3e-3, "schedule": "constant"}
    on_cpu = {"precision": "float32", "activation_checkpointing": False, "warmup_steps": 0}
    return DpoRecipe(**small | on_cpu | changes)


@pytest.fixture(scope="module")
def tokenizer():
    return toy_tokenizer("brief")


@pytest.fixture
def one_pass_per_batch(monkeypatch):
    """Sorted by length, a batch of four would hold copies of one pair instead of all four."""
    monkeypatch.setattr(sft, "grouped_by_length", lambda order, *_: order)


def log_probabilities(model, tokenizer, side):
    """Score each pair's side alone: no padding, no TRL, and the tokenizer's own templating."""
    scores = []
    for pair in PAIRS:
        dialog = template_messages([*pair.prompt, getattr(pair, side)])
        prompt = tokenizer.apply_chat_template(dialog[:-1], add_generation_prompt=True)["input_ids"]
        text = tokenizer.apply_chat_template(dialog, tokenize=False).rstrip("\n")
        ids = torch.tensor(tokenizer.encode(text, add_special_tokens=False))
        each = model(ids[None]).logits[0, :-1].log_softmax(-1).gather(1, ids[1:, None])
        scores.append(each[len(prompt) - 1 :, 0])
    return scores


def by_formula(policy, reference, tokenizer, settings):
    rewards = {}
    for side in ("chosen", "rejected"):
        now, before = (
            torch.stack([each.sum() for each in log_probabilities(model, tokenizer, side)])
            for model in (policy, reference)
        )
        rewards[side] = settings.beta * (now - before.detach())
    margin = rewards["chosen"] - rewards["rejected"]
    supervised = -torch.cat(log_probabilities(policy, tokenizer, "chosen")).mean()
    loss = -logsigmoid(margin).mean() + settings.supervised_weight * supervised
    gradient = torch.autograd.grad(loss, list(policy.parameters()))
    return {
        "loss": loss.item(),
        "chosen_reward": rewards["chosen"].mean().item(),
        "rejected_reward": rewards["rejected"].mean().item(),
        "margin": margin.mean().item(),
        "accuracy": (margin > 0).float().mean().item(),
        "grad_norm": torch.cat([each.flatten() for each in gradient]).norm().item(),
    }


@pytest.mark.parametrize(
    "changes", [{}, {"micro_batch": 1, "beta": 0.3}, {"supervised_weight": 0.5}, {"lora_rank": 4}]
)
@pytest.mark.usefixtures("one_pass_per_batch")
def test_the_logged_loss_is_the_formula_against_a_frozen_reference(tokenizer, tmp_path, changes):
    settings = recipe(**changes)
    reference, policy = toy_model(tokenizer), toy_model(tokenizer)
    train_dpo(policy, tokenizer, PAIRS, recipe(**changes, steps=2), tmp_path / "two")
    log = train_dpo(toy_model(tokenizer), tokenizer, PAIRS, settings, tmp_path / "three").log
    expected = by_formula(policy, reference, tokenizer, settings)
    if settings.lora_rank:
        del expected["grad_norm"]  # The trainer's is over the adapter alone.
    assert {key: log[2][key] for key in expected} == pytest.approx(expected, rel=1e-3, abs=1e-4)
    assert expected["margin"] > 0.01
    assert [row["step"] for row in log] == [1, 2, 3]
    assert (log[0]["chosen_reward"], log[0]["rejected_reward"]) == pytest.approx((0, 0), abs=1e-5)
    if not settings.supervised_weight:
        assert log[0]["loss"] == pytest.approx(math.log(2), abs=1e-4)


def test_pitfall_9_the_trainer_reads_the_original_arguments_and_schemas(tmp_path, monkeypatch):
    """As nested Arrow columns, each tool would gain the other's keys as nulls."""
    tokenizer, texts, collate = toy_tokenizer(), [], dpo.collate

    def spy(batch):
        collated = collate(batch)
        for ids, length in zip(collated["input_ids"], collated["lengths"], strict=True):
            texts.append(tokenizer.decode(ids[:length]))
        return collated

    monkeypatch.setattr(dpo, "collate", spy)
    write_pairs(tmp_path / "pairs", PAIRS[:2], TOOLS)
    pairs, tools = read_pairs(tmp_path / "pairs")
    settings = recipe(steps=1, batch_size=2)
    train_dpo(toy_model(tokenizer), tokenizer, pairs, settings, tmp_path / "out", tools=tools)
    said = [text.rpartition("assistant\n")[2].removesuffix("<|im_end|>") for text in texts]
    written = [json.loads(text.split("\n")[1])["arguments"] for text in said if text != "Done."]
    assert sorted(written, key=len) == [{"card": "C-7"}] * 2 + [{"amount": 5000, "months": 12}]
    for text in texts:
        offered = text.rpartition("<tools>\n")[2].partition("\n</tools>")[0]
        assert [json.loads(line) for line in offered.split("\n")] == TOOLS


def test_a_stock_trainer_reads_the_file_into_the_same_tokens(tmp_path):
    tokenizer = toy_tokenizer()
    write_pairs(tmp_path, PAIRS, TOOLS)
    file, cache = str(tmp_path / "pairs.jsonl"), str(tmp_path / "cache")
    rows = load_dataset("json", data_files=file, cache_dir=cache, split="train")
    assert [is_conversational(row) for row in rows] == [True] * 4

    model = toy_model(tokenizer)
    config = DPOConfig(str(tmp_path / "out"), use_cpu=True, bf16=False, max_length=2048)
    dataset = preference_dataset(tmp_path)
    stock = DPOTrainer(model, deepcopy(model), config, None, dataset, processing_class=tokenizer)
    ours, _ = tokenise(PAIRS, chat_format(model, tokenizer), TOOLS, 2048)
    newline = tokenizer.encode("\n")  # TRL also scores what follows the closing token.
    for row, tokens in zip(stock.train_dataset, ours, strict=True):
        assert row["prompt_ids"] == tokens.prompt.tolist()
        assert row["chosen_ids"] == tokens.chosen.tolist() + newline
        assert row["rejected_ids"] == tokens.rejected.tolist() + newline


def test_every_pair_is_trained_on_or_counted(tokenizer, tmp_path):
    unusable = [Pair(ASKED, BLOCK, BLOCK), Pair(ASKED, BLOCK, says("No. " * 200)), PAIRS[0]]
    settings, model = recipe(steps=1, batch_size=3, max_length=500), toy_model(tokenizer)
    outcome = train_dpo(model, tokenizer, PAIRS + unusable, settings, tmp_path / "some")
    left_out = {"same_tokens": 1, "too_long": 1, "duplicate": 1, "beyond_last_step": 1}
    account = {"offered": 7, "trained_on": 3, "left_out": left_out, "epochs": 0.75}
    assert outcome.manifest["pairs"] == account
    with pytest.raises(InputError, match=r"no pairs to train on \(1 same_tokens, 1 too_long\)"):
        train_dpo(model, tokenizer, unusable[:2], settings, tmp_path / "none")


@pytest.mark.parametrize(("limit", "warnings"), [(5.0, 1), (1e6, 0)])
def test_a_margin_that_stays_high_is_warned_of(tokenizer, tmp_path, caplog, limit, warnings):
    settings = recipe(steps=14, batch_size=1, learning_rate=0.05, margin_limit=limit)
    log = train_dpo(toy_model(tokenizer), tokenizer, PAIRS[2:3], settings, tmp_path).log
    above = [row["step"] for row in log if row["margin"] > limit]
    assert [row["step"] for row in log if row["margin_above_limit"]] == above
    said = [message for message in caplog.messages if "margin" in message]
    assert len(said) == warnings
    if warnings:
        assert said[0].startswith(f"step {above[4]}: the margin has stayed above 5 for 5 steps")


@pytest.mark.parametrize("lora_rank", [0, 4])
@pytest.mark.usefixtures("one_pass_per_batch")
def test_a_resumed_run_ends_as_an_unbroken_one(tokenizer, tmp_path, caplog, lora_rank):
    changes = {"schedule": "cosine", "margin_limit": 1e-6, "lora_rank": lora_rank}
    settings = recipe(steps=8, batch_size=3, checkpoint_every=3, **changes)

    def train(name, scores, pairs=PAIRS):
        def validate(_):
            if not scores:
                raise KeyboardInterrupt
            return {"reward": scores.pop(0)}

        caplog.clear()
        model = toy_model(tokenizer)
        log = train_dpo(model, tokenizer, pairs, settings, tmp_path / name, validate=validate).log
        curves = [[row.get(key) for key in ("step", "loss", "margin", "tokens")] for row in log]
        return curves, weights_hash(model), [m for m in caplog.messages if "margin" in m]

    whole = train("whole", [0, 1, 2, 3])
    assert len(whole[2]) == 1
    with pytest.raises(KeyboardInterrupt):
        train("broken", [0, 1])
    with pytest.raises(InputError, match="another configuration"):
        train("broken", [], PAIRS[:3])
    assert train("broken", [2, 3]) == whole
    assert train("broken", [])[:2] == whole[:2]


def test_the_paper_profile_is_table_4(monkeypatch):
    settings = load_profile("paper").dpo
    monkeypatch.setattr(dpo, "DPOConfig", dict)  # The real one wants hardware with bfloat16.
    monkeypatch.setenv("WORLD_SIZE", "40")
    expected = {
        "loss_type": ["sigmoid"],
        "beta": 0.1,
        "sync_ref_model": False,
        "max_steps": 885,
        "per_device_train_batch_size": 1,
        "gradient_accumulation_steps": 1,
        "learning_rate": 5e-7,
        "lr_scheduler_type": "cosine",
        "bf16": True,
        "max_length": 32_768,
        "save_steps": 90,
    }
    config = dpo_config(settings)
    assert {key: config[key] for key in expected} == expected
    assert (settings.optimizer, settings.lora_rank, settings.margin_limit) == ("adamw", 0, 5)
    assert settings.activation_checkpointing and settings.warmup_steps


def test_only_a_student_that_reads_its_prompt_is_asked_to_revise(tokenizer):
    profile = load_profile("smoke", ["dpo.construction=self"])
    blind = LocalModel(toy_model(tokenizer), tokenizer)
    assert type(preference.chosen_source(profile, blind)) is ClosestSample
    assert type(preference.chosen_source(profile, FunctionModel(str))) is Revision


def test_a_served_teacher_is_shown_the_students_layout():
    with serve(lambda body: "No.") as server:
        settings = ["dpo.construction=teacher", "teacher.model=big", f"teacher.url={server.url}"]
        profile = load_profile("pretrained", settings)
        described = preference.chosen_source(profile, FunctionModel(str)).model.describe()
    assert (described["login_context"], len(described["tools"])) == ("turn", 10)


def test_a_profile_takes_a_checkpoint_through_a_served_teacher_and_judge(
    tokenizer, tmp_path, monkeypatch
):
    model = toy_model(tokenizer)
    with torch.no_grad():  # Untrained, it would never end a message.
        model.model.embed_tokens.weight[:, 0] = 1
        model.lm_head.weight[:, 0] = -2
        model.lm_head.weight[tokenizer.convert_tokens_to_ids([*"abc", "<|im_end|>"]), 0] = 2
    for part in (model, tokenizer):
        part.save_pretrained(tmp_path / "base")
    monkeypatch.setattr(preference, "SUITE_SIZES", {"heldout": 20})
    sizes = ["dpo.construction=teacher", "dpo.conversations=4", "dpo.validation_cases=2"]
    corpus = preference.preference_conversations(load_profile("smoke", sizes))
    known = {one.messages[0].content: one for one in corpus}

    def handler(body):
        if body["model"] == "judge":
            return '{"acceptable": true}'
        right = known[body["messages"][0]["content"]].messages[len(body["messages"])]
        return right if right.tool_calls else f"Right. {right.content}"

    with serve(handler) as server:
        roles = ("teacher", "judge")
        served = [s for role in roles for s in (f"{role}.model={role}", f"{role}.url={server.url}")]
        profile = load_profile("smoke", sizes + served)
        outcome = preference.train_preferences(profile, tmp_path / "dpo", tmp_path / "base")
        asked = len(server.requests)
        again = preference.train_preferences(profile, tmp_path / "dpo", tmp_path / "base")
    assert (again.log, len(server.requests)) == (outcome.log, asked)
    assert {body["model"] for body in server.requests} == set(roles)
    report = read_report(tmp_path / "dpo-pairs")
    assert (report["writer"]["model"], report["training"]["offered"]) == (
        "teacher",
        report["pairs"],
    )
    assert report["pairs"] + sum(report["left_out"].values()) == report["divergences"]
    assert [row["validation_cases"] for row in outcome.log] == [2, 2, 2]
