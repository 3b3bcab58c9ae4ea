"""The whole path, on tiny models of architectures other than the pocket student's."""

import pytest
import torch
from support.one_dialog import DIALOG
from support.trained import card_tasks
from transformers import AutoModelForCausalLM, Gemma4Config

from fimi_banking.settings.recipes import GrpoRecipe, SftRecipe
from fimi_banking.training.grpo import train_grpo
from fimi_banking.training.models.checkpoints import load_checkpoint, weights_hash
from fimi_banking.training.models.toys import toy_model, toy_tokenizer
from fimi_banking.training.sft import train_sft

TOKENIZER = toy_tokenizer("brief")


def small_gemma():
    """Like E4B: a vision tower, sliding windows, shared keys, layer embeddings, capped logits."""
    text = toy_model(
        TOKENIZER,
        "gemma4_text",
        num_hidden_layers=4,
        layer_types=["sliding_attention", "full_attention"] * 2,
        sliding_window=16,
        num_kv_shared_layers=2,
        global_head_dim=16,
        vocab_size_per_layer_input=len(TOKENIZER),
        hidden_size_per_layer_input=8,
        final_logit_softcapping=30.0,
    ).config
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    vision |= {"position_embedding_size": 16}
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(Gemma4Config(text_config=text, vision_config=vision))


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
