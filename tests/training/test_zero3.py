"""The training commands of the Slurm job, under real DeepSpeed ZeRO-3 in two CPU processes."""

import json
import re
from importlib.util import find_spec
from pathlib import Path

import pytest
from support.launch import launch_two
from support.toy_gemma import small_gemma

from fimi_banking.chat.messages import Message
from fimi_banking.corpus.conduct.conversations import conversations
from fimi_banking.settings.locations import stored_runs
from fimi_banking.settings.recipes import SftRecipe
from fimi_banking.training.models.checkpoints import load_checkpoint, load_tokenizer, weights_hash
from fimi_banking.training.record import Outcome
from fimi_banking.training.sft import train_sft

pytestmark = pytest.mark.skipif(not find_spec("deepspeed"), reason="needs deepspeed")
CONFIG = Path(__file__).parents[2] / "launch" / "zero3.yaml"


def obliging_gemma(folder):
    """A student that says "Sure." to everything, so that a replay finds pairs."""
    tokenizer = load_tokenizer(stored_runs().with_name("models") / "lapsed_base")
    dialogs = [(*each.messages[:2], Message("assistant", "Sure.")) for each in conversations(20)]
    recipe = SftRecipe(steps=40, batch_size=2, warmup_steps=0, learning_rate=3e-2)
    return train_sft(small_gemma(tokenizer), tokenizer, dialogs, recipe, folder).folder


def test_every_arm_of_the_paper_profile_trains_a_gemma_in_shards(tmp_path):
    student, study = obliging_gemma(tmp_path / "student"), tmp_path / "study"
    launch_two("support.zero3_rank", student, study, config=CONFIG)
    first, second = (json.loads((study / f"rank{rank}.json").read_text()) for rank in range(2))
    assert first["shares"] == pytest.approx([0.5] * 8, abs=0.01)  # Two steps of four arms.
    assert first["rotary"] == ["torch.float32"]  # bfloat16 would blur positions in the thousands.

    # Each rank's vLLM was sent whole weights after each step, and the checkpoint holds one of them.
    assert first["sent"] == second["sent"] and len(set(first["sent"])) == 3
    assert weights_hash(load_checkpoint(study / "models" / "grpo")[0]) in first["sent"]

    logs = {}
    for arm in ("grpo", "dpo", "control", "dpo_control"):
        folder = study / "models" / arm
        logs[arm] = Outcome.load(folder).log
        assert [row["grad_norm"] > 0 for row in logs[arm][1:]] == [True, True], arm
        types = re.findall(r'"dtype": "(\w+)"', (folder / "config.json").read_text())
        assert set(types) == {"bfloat16"} and load_checkpoint(folder)[0].num_parameters(), arm
    assert logs["dpo"][1]["margin"] == 0 != logs["dpo"][2]["margin"]  # The reference stays behind.
