import runpy
import sys
from pathlib import Path

import pytest
from support.trained import card_tasks

from fimi_banking.files.inputs import InputError
from fimi_banking.settings.recipes import GrpoRecipe
from fimi_banking.training.grpo import train_grpo
from fimi_banking.training.models.checkpoints import load_checkpoint
from fimi_banking.training.record import Outcome

TASKS, VALIDATION = card_tasks(4, "train"), card_tasks(1)
SMALL = {"tasks_per_step": 1, "temperature": 1.6, "max_turn_tokens": 16, "turn_budget": 2}


def letters(task, trajectory, score):
    return 100 + sum(len(message.content) for message in trajectory.messages)


def train(checkpoint, out, reward=letters, **settings):
    model, tokenizer = load_checkpoint(checkpoint)
    model.get_decoder().norm.weight.data *= 0.7  # The start is not what its folder holds.
    recipe = GrpoRecipe(steps=2, learning_rate=1e-2, **SMALL | settings)
    return train_grpo(model, tokenizer, TASKS, VALIDATION, recipe, out, reward=reward).log


@pytest.mark.parametrize("lora_rank", [0, 2])
def test_the_kl_term_is_zero_at_the_start_and_then_joins_the_loss(
    trained_checkpoint, tmp_path, lora_rank
):
    _, free_first, free = train(trained_checkpoint, tmp_path / "free", lora_rank=lora_rank)
    _, first, held = train(
        trained_checkpoint, tmp_path / "held", lora_rank=lora_rank, kl_coefficient=5
    )
    assert "kl" not in free and first["kl"] == pytest.approx(0, abs=1e-8) and held["kl"] > 1e-5
    assert first["grad_norm"] == pytest.approx(free_first["grad_norm"], rel=1e-3)
    assert held["reward"] == free["reward"] > 100 and held["validation_reward"] > 100
    assert held["loss"] - free["loss"] == pytest.approx(5 * held["kl"], rel=0.05, abs=2e-4)
    with pytest.raises(InputError, match="own_reward"):
        train(trained_checkpoint, tmp_path / "free", reward=None, lora_rank=lora_rank)


def test_the_example_trains_on_its_own_reward(trained_checkpoint, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["", str(trained_checkpoint), str(tmp_path), "1"])
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / "own_reward.py"))
    outcome = Outcome.load(tmp_path)
    assert outcome.manifest["own_reward"]["name"].endswith(":brief")
    assert outcome.log[-1]["reward"] < outcome.log[-1]["paper_reward"]
