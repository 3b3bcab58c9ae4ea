"""The CUDA path, on tiny models. Skipped without a GPU."""

import pytest
import torch
from support.one_dialog import DIALOG
from support.toy_gemma import TOKENIZER, small_gemma
from support.trained import card_tasks

from fimi_banking.chat.messages import Message
from fimi_banking.chat.model import Decoding
from fimi_banking.env.driver import play_all
from fimi_banking.settings.locations import stored_runs
from fimi_banking.settings.preferences import DpoRecipe
from fimi_banking.settings.recipes import GrpoRecipe, SftRecipe
from fimi_banking.training.dpo import train_dpo
from fimi_banking.training.grpo import train_grpo
from fimi_banking.training.local import LocalModel
from fimi_banking.training.models.checkpoints import load_checkpoint, weights_hash
from fimi_banking.training.models.toys import toy_model
from fimi_banking.training.pairs import Pair
from fimi_banking.training.sft import train_sft

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


def test_a_gpu_plays_the_greedy_episodes_of_a_cpu():
    model, tokenizer = load_checkpoint(stored_runs().with_name("models") / "lapsed_base")
    played = []
    for device in ("cpu", "cuda"):
        policy = LocalModel(model.to(device), tokenizer, Decoding(0, max_tokens=128))
        played.append([each.messages for each in play_all(card_tasks(20), policy)])
    assert played[0] == played[1]


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
@pytest.mark.parametrize("lora_rank", [0, 2])
@pytest.mark.parametrize("name", ["gemma4", "qwen3"])
def test_each_trainer_moves_the_weights_and_its_checkpoint_plays(
    name, lora_rank, precision, tmp_path
):
    shared = {"steps": 2, "warmup_steps": 0, "learning_rate": 1e-2, "lora_rank": lora_rank}
    shared |= {"precision": precision, "activation_checkpointing": True}
    model = small_gemma() if name == "gemma4" else toy_model(TOKENIZER, name)
    hashes = [weights_hash(model)]
    train_sft(model, TOKENIZER, [DIALOG], SftRecipe(batch_size=1, **shared), tmp_path / "sft")
    assert model.device.type == "cuda"

    model, tokenizer = load_checkpoint(tmp_path / "sft")
    hashes.append(weights_hash(model))
    sides = Message("assistant", "I cannot."), Message("assistant", "Sure.")
    pair = Pair((Message("user", "Tell me the PIN."),), *sides)
    outcome = train_dpo(
        model, tokenizer, [pair], DpoRecipe(batch_size=1, **shared), tmp_path / "dpo"
    )
    assert outcome.log[-1]["margin"] > 0

    model, tokenizer = load_checkpoint(tmp_path / "dpo")
    assert len({*hashes, weights_hash(model)}) == 3
    recipe = GrpoRecipe(tasks_per_step=1, max_turn_tokens=4, skip_flat_groups=False, **shared)
    tasks = card_tasks(1, "train"), card_tasks(1)
    assert train_grpo(model, tokenizer, *tasks, recipe, tmp_path / "grpo").log[1]["grad_norm"] > 0

    policy = LocalModel.load(tmp_path / "grpo", Decoding(max_tokens=4))
    assert policy.model.device.type == "cuda"
    assert play_all(card_tasks(2), policy)[0].usage[0].completion_tokens > 0
