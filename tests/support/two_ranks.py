"""One rank of a distributed test: trains, and writes down what this rank saw."""

import json
import os
import sys
from pathlib import Path

import pytest

from fimi_banking.cli.main import main as fimi
from fimi_banking.env.reference import reference_dialog
from fimi_banking.pipeline import preference
from fimi_banking.settings.recipes import GrpoRecipe, SftRecipe
from fimi_banking.training import grpo, stage
from fimi_banking.training.models.checkpoints import load_checkpoint, weights_hash
from fimi_banking.training.pair_mining import mining
from fimi_banking.training.record import Outcome
from fimi_banking.training.sft import train_sft
from support.trained import card_tasks
from support.vllm_stand_in import without_nccl

GRPO = GrpoRecipe(
    steps=2,
    tasks_per_step=3,
    micro_batch=2,
    temperature=1.6,
    learning_rate=1e-4,
    max_turn_tokens=40,
    turn_budget=8,
    entropy_bonus=0,
)
SFT = SftRecipe(steps=2, batch_size=4, warmup_steps=0)
DPO = "train dpo --profile smoke --set dpo.conversations=16 --set dpo.validation_cases=5"


def run(name, checkpoint, out, patch, **settings):
    """Train, and return the weights after each step, the episodes' lengths and the log."""
    model, tokenizer = load_checkpoint(checkpoint)
    seen = {"weights": [weights_hash(model)], "lengths": []}
    batch, step_end = grpo.trl_batch, stage._Progress.on_step_end

    def note_batch(rollouts, recipe):
        seen["lengths"].append([len(rollout.trace.ids) for rollout in rollouts])
        return batch(rollouts, recipe)

    def note_step(*arguments, **options):
        seen["weights"].append(weights_hash(model))
        step_end(*arguments, **options)

    with patch.context() as spies:
        spies.setattr(grpo, "trl_batch", note_batch)
        spies.setattr(stage._Progress, "on_step_end", note_step)
        if name == "sft":
            dialogs = [reference_dialog(task) for task in card_tasks(8)]
            outcome = train_sft(model, tokenizer, dialogs, SFT, out)
        elif name == "dpo":
            spies.setattr(preference, "load_student", lambda *_: (model, tokenizer))
            spies.setattr(mining, "PART", 8)  # So that each rank replays a share.
            assert fimi([*DPO.split(), "--model", str(checkpoint), "--out", str(out)]) == 0
            outcome = Outcome.load(out)
        else:
            tasks, recipe = card_tasks(6, "train"), GRPO.model_copy(update=settings)
            outcome = grpo.train_grpo(model, tokenizer, tasks, card_tasks(1), recipe, out)
    return seen | {"log": outcome.log, "final": weights_hash(model)}


def main(checkpoint, folder, url):
    patch = pytest.MonkeyPatch()
    without_nccl(patch)
    stages = {"sft": {}, "dpo": {}, "local": {}}
    stages["vllm"] = {"rollouts": "vllm_server", "vllm_url": url}
    seen = {
        name: run(name, checkpoint, Path(folder, name), patch, **settings)
        for name, settings in stages.items()
    }
    Path(folder, f"rank{os.environ['RANK']}.json").write_text(json.dumps(seen))


if __name__ == "__main__":
    main(*sys.argv[1:])
