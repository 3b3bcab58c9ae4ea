"""Rejection sampling, and the control that learns from chosen sides."""

import json
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
from support.trained import card_tasks

from fimi_banking.chat.messages import Message
from fimi_banking.runs.manifest import FIGURES
from fimi_banking.runs.records import Run, RunWriter
from fimi_banking.runs.scoring import score_trial
from fimi_banking.settings.recipes import RftRecipe, SftRecipe
from fimi_banking.training import rft, sft
from fimi_banking.training.generation.rollouts import World
from fimi_banking.training.models.checkpoints import load_checkpoint
from fimi_banking.training.models.toys import toy_model, toy_tokenizer
from fimi_banking.training.rft import sample_dialogs


def test_exactly_the_episodes_with_full_reward_are_kept_and_played_once(
    trained_checkpoint, tmp_path
):
    recipe = RftRecipe(tasks=6, temperature=1.6, max_turn_tokens=40, turn_budget=8)
    student, tasks = load_checkpoint(trained_checkpoint), card_tasks(8, "train")
    samples = sample_dialogs(*student, tasks, recipe, tmp_path, World())
    trials = Run.load(tmp_path).trials()
    passed = [t.trajectory.messages[:-1] for t in trials if score_trial(t).guarded_passed]
    assert [tuple(dialog[1:]) for dialog in samples.dialogs] == passed
    assert 0 < len(passed) < samples.episodes == 24
    assert sample_dialogs(*student, tasks, recipe, tmp_path, World()) == samples


def test_interrupted_sampling_pays_for_every_sitting_and_scores_each_episode_once(
    trained_checkpoint, tmp_path, monkeypatch
):
    recipe = RftRecipe(tasks=3, samples_per_task=2, max_turn_tokens=40, turn_budget=8)
    student, tasks = load_checkpoint(trained_checkpoint), card_tasks(3, "train")
    clock, store = SimpleNamespace(now=0), RunWriter.add_trajectory

    def store_at_a_cost(writer, trajectory):
        if clock.now == 40 and first_sitting:
            raise OSError("the disk is full")
        store(writer, trajectory)
        clock.now += 10

    monkeypatch.setattr(rft, "time", SimpleNamespace(process_time=lambda: clock.now))
    monkeypatch.setattr(RunWriter, "add_trajectory", store_at_a_cost)
    monkeypatch.setattr(rft, "score", scorer := Mock(wraps=rft.score))
    first_sitting = True
    with pytest.raises((OSError, ExceptionGroup)):
        sample_dialogs(*student, tasks, recipe, tmp_path, World())
    assert Run.load(tmp_path).incomplete() == 2
    first_sitting = False
    assert sample_dialogs(*student, tasks, recipe, tmp_path, World()).cpu_seconds == 60
    assert scorer.call_count == 6 and not (tmp_path / FIGURES).exists()


def test_the_command_trains_on_its_own_episodes(fimi, trained_checkpoint, tmp_path):
    settings = "data.families=freeze_card data.train_tasks=4 data.validation_tasks=2 rft.steps=2"
    words = [word for setting in settings.split() for word in ("--set", setting)]
    out = tmp_path / "rft"
    result = fimi("train", "rft", "--model", trained_checkpoint, *words, "--out", out, "--json")
    assert json.loads(result.out)["steps"] == 2
    assert json.loads((out / "training.json").read_text())["recipe"]["reward"] == "guarded"


@pytest.mark.parametrize(("last_only", "learnt"), [(True, ["No."]), (False, ["Whose?", "No."])])
def test_a_chosen_side_is_learnt_without_its_prompt(last_only, learnt, tmp_path, monkeypatch):
    tokenizer, seen, step = toy_tokenizer(), [], sft._Trainer.training_step

    def spy(trainer, model, inputs, *rest, **options):
        seen.append(tokenizer.decode(inputs["labels"][inputs["labels"] != -100]))
        return step(trainer, model, inputs, *rest, **options)

    monkeypatch.setattr(sft._Trainer, "training_step", spy)
    turns = zip(["user", "assistant"] * 2, ["The PIN?", "Whose?", "His.", "No."], strict=True)
    dialog, recipe = [Message(*turn) for turn in turns], SftRecipe(steps=1, batch_size=1)
    sft.train_sft(
        toy_model(tokenizer), tokenizer, [dialog], recipe, tmp_path, last_turn_only=last_only
    )
    assert seen[0].split("<|im_end|>")[:-1] == learnt
