"""Pitfalls 7 and 8 on the paths that test_sft.py and test_grpo.py leave: DPO, and vLLM rollouts."""

import os
from unittest import mock

import pytest
from support.gradients import watch_loss
from support.trained import card_tasks
from support.vllm_stand_in import Engine, colocate

from fimi_banking.chat.messages import Message, ToolCall
from fimi_banking.settings.preferences import DpoRecipe
from fimi_banking.settings.recipes import GrpoRecipe
from fimi_banking.training import grpo
from fimi_banking.training.dpo import train_dpo
from fimi_banking.training.models.checkpoints import load_checkpoint
from fimi_banking.training.models.templates import ChatFormat
from fimi_banking.training.models.toys import toy_model, toy_tokenizer
from fimi_banking.training.pairs import Pair


@pytest.mark.parametrize("settings", [{}, {"supervised_weight": 0.5, "lora_rank": 2}])
def test_pitfall_8_in_dpo_only_the_two_replies_get_a_gradient(settings, tmp_path, monkeypatch):
    prompt = (
        Message("user", "My balance?"),
        Message("assistant", tool_calls=(ToolCall.of("get_balance", {}),)),
        Message("tool", '{"balance": 8200}', tool_call_id="call_0"),
        Message("assistant", "It is 8200."),
        Message("user", "Move 200 to savings"),
    )
    replies = Message("assistant", "Shall I move 200 to savings?"), Message("assistant", "Done.")
    tokenizer = toy_tokenizer("brief")
    model = toy_model(tokenizer)
    rows = watch_loss(model, monkeypatch)
    on_cpu = {"precision": "float32", "activation_checkpointing": False, "warmup_steps": 0}
    recipe = DpoRecipe(steps=1, batch_size=1, **on_cpu | settings)
    train_dpo(model, tokenizer, [Pair(prompt, *replies)], recipe, tmp_path)
    learnt = {tokenizer.decode([ids[at] for at in positions]) for ids, positions in rows}
    assert learnt == {ChatFormat(tokenizer).turn(reply).text for reply in replies}


def test_pitfalls_7_and_8_the_gradient_reaches_exactly_what_vllm_sampled(
    trained_checkpoint, tmp_path, monkeypatch
):
    engine, turns = Engine(trained_checkpoint), []
    sample = engine.sample

    def noted(*arguments, **options):
        answers = sample(*arguments, **options)
        turns.extend((list(prompt), list(ids)) for prompt, ids, _ in answers)
        return answers

    monkeypatch.setattr(engine, "sample", noted)
    colocate(monkeypatch, engine)
    model, tokenizer = load_checkpoint(trained_checkpoint)
    rows = watch_loss(model, monkeypatch)
    small = {"steps": 1, "tasks_per_step": 2, "max_turn_tokens": 40, "turn_budget": 8}
    recipe = GrpoRecipe(rollouts="vllm_colocate", temperature=1.6, skip_flat_groups=False, **small)
    with mock.patch.dict(os.environ):  # TRL sets the variables of a distributed run.
        grpo.train_grpo(model, tokenizer, card_tasks(4, "train"), card_tasks(1), recipe, tmp_path)
    assert len(rows) == 2 * recipe.group_size < len(turns)
    for ids, positions in rows:
        own = [(p, turn) for p, turn in turns if ids[: len(p) + len(turn)] == p + turn]
        assert (
            set(positions) == {len(p) + at for p, turn in own for at in range(len(turn))} != set()
        )
