"""The whole path, on tiny models of architectures other than the pocket student's."""

import re

import pytest
from support.one_dialog import DIALOG
from support.toy_gemma import TOKENIZER, small_gemma
from support.trained import card_tasks

from fimi_banking.settings.recipes import GrpoRecipe, SftRecipe
from fimi_banking.training.grpo import train_grpo
from fimi_banking.training.models.checkpoints import load_checkpoint, weights_hash
from fimi_banking.training.models.toys import toy_model
from fimi_banking.training.sft import train_sft


@pytest.mark.parametrize("lora_rank", [0, 2])
def test_a_trained_gemma_has_what_a_server_needs_to_build_it(lora_rank, tmp_path):
    source, out = tmp_path / "source", tmp_path / "out"
    small_gemma().save_pretrained(source)
    TOKENIZER.save_pretrained(source)
    (source / "processor_config.json").write_text('{"processor_class": "Gemma4Processor"}')
    model, tokenizer = load_checkpoint(source)
    recipe = SftRecipe(steps=1, batch_size=1, warmup_steps=0, lora_rank=lora_rank)
    train_sft(model.bfloat16(), tokenizer, [DIALOG], recipe, out)  # As DeepSpeed leaves it.
    assert "Gemma4Processor" in (out / "processor_config.json").read_text()
    assert set(re.findall(r'"dtype": "(\w+)"', (out / "config.json").read_text())) == {"bfloat16"}


@pytest.mark.parametrize(
    ("name", "lora_rank"), [("gemma4", 0), ("gemma4", 2), ("qwen3", 2), ("gpt2", 2)]
)
def test_sft_then_grpo_from_the_saved_checkpoint(name, lora_rank, tmp_path):
    model = small_gemma() if name == "gemma4" else toy_model(TOKENIZER, name)
    start, shared = weights_hash(model), {"steps": 1, "lora_rank": lora_rank}
    recipe = SftRecipe(batch_size=1, warmup_steps=0, **shared)
    train_sft(model, TOKENIZER, [DIALOG], recipe, tmp_path / "sft")
    loaded, tokenizer = load_checkpoint(tmp_path / "sft")
    assert weights_hash(loaded) == weights_hash(model) != start

    recipe = GrpoRecipe(
        tasks_per_step=1,
        max_turn_tokens=4,
        skip_flat_groups=False,
        activation_checkpointing=True,
        **shared,
    )
    tasks, validation, heldout = (
        card_tasks(1, pool) for pool in ("train", "validation", "heldout")
    )
    outcome = train_grpo(
        loaded, tokenizer, tasks, validation, recipe, tmp_path / "grpo", heldout=heldout
    )
    assert outcome.log[1]["grad_norm"] > 0  # From the entropy bonus alone.
    assert [row["heldout_episodes"] for row in outcome.log] == [1, 1]
    assert weights_hash(load_checkpoint(outcome.folder)[0]) == weights_hash(model)
