"""One rank under DeepSpeed ZeRO-3 on a CPU: trains, and writes down what this rank saw."""

import json
import os
import sys
from importlib import import_module
from pathlib import Path

import pytest
from accelerate import DistributedType, PartialState
from transformers import training_args
from transformers.integrations.deepspeed import unset_hf_deepspeed_config

from fimi_banking.cli.main import main as fimi
from fimi_banking.pipeline import readiness
from fimi_banking.training import dpo, grpo, sft, stage
from support.vllm_stand_in import Engine, colocate

SMALL = {
    "customer.model": "",
    "judge.model": "",
    "data.families": "core",
    "data.train_tasks": 8,
    "data.validation_tasks": 2,
    "data.conversations": 4,
    "evaluation.max_tokens": 8,
    "control.batch_size": 4,
    "grpo.tasks_per_step": 1,
    "grpo.max_turn_tokens": 8,
    "grpo.turn_budget": 2,
    "dpo.conversations": 8,
    "dpo.batch_size": 4,
    "dpo.validation_cases": 3,
}
SHORT = {"steps": 2, "checkpoint_every": 1, "warmup_steps": 0, "learning_rate": 1e-3}
SMALL |= {f"{arm}.{key}": SHORT[key] for arm in ("grpo", "dpo", "control") for key in SHORT}
ARMS = {"grpo": "grpo", "dpo": "dpo", "control": "sft", "dpo_control": "sft"}


def as_if_on_gpus(patch):
    """accelerate starts DeepSpeed only on an accelerator, though DeepSpeed has a CPU mode."""
    settings = stage.trainer_settings
    for module in (sft, dpo, grpo):
        patch.setattr(module, "trainer_settings", lambda *a: settings(*a) | {"use_cpu": False})
    patch.setattr(PartialState, "_prepare_backend", lambda *_: ("gloo", DistributedType.MULTI_CPU))
    patch.setattr(training_args, "is_torch_bf16_gpu_available", lambda: True)
    patch.setattr(import_module("deepspeed.comm.torch"), "build_shm_op", lambda: None)  # No C++.
    patch.setattr(readiness, "_devices", lambda *_: "a CPU")
    patch.setattr(readiness, "_packages", lambda *_: "a stand-in for vLLM")


def main(student, folder):
    patch, shares, engine = pytest.MonkeyPatch(), [], Engine(student)
    buffers = set()
    as_if_on_gpus(patch)
    colocate(patch, engine)
    step_end = stage._Progress.on_step_end

    def note_step(progress, *arguments, **options):
        weights = list(progress.trainer.model.parameters())
        shares.append(sum(w.ds_tensor.numel() for w in weights) / sum(w.ds_numel for w in weights))
        buffers.update(
            str(b.dtype) for n, b in progress.trainer.model.named_buffers() if "freq" in n
        )
        step_end(progress, *arguments, **options)

    patch.setattr(stage._Progress, "on_step_end", note_step)
    settings = [f"--set={key}={value}" for key, value in SMALL.items()]
    study = ["--profile", "paper", "--out", folder, f"--set=student.model={student}", *settings]
    for arm, method in ARMS.items():
        assert fimi(["train", method, "--arm", arm, *study]) == 0
        unset_hf_deepspeed_config()  # As in a new process, or the next model would load in shards.
    seen = {"shares": shares, "sent": engine.versions, "rotary": sorted(buffers)}
    Path(folder, f"rank{os.environ['RANK']}.json").write_text(json.dumps(seen))


if __name__ == "__main__":
    main(*sys.argv[1:])
