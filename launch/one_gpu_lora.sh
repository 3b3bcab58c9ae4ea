#!/usr/bin/env bash
# GRPO on the guarded reward, with LoRA, on one 80 GB GPU that also holds vLLM. The customer is scripted
# and the judge rule-based, so no server is needed. Arguments go to `fimi train`: try --dry-run first.
set -euo pipefail

export CUDA_VISIBLE_DEVICES=${CUDA_VISIBLE_DEVICES:-0}
exec fimi train grpo --profile paper --out out/models/paper/grpo-lora \
  --set grpo.reward=guarded --set grpo.lora_rank=16 --set grpo.learning_rate=1e-5 \
  --set grpo.steps=100 --set grpo.tasks_per_step=8 --set grpo.skip_flat_groups=true \
  --set customer.model= --set judge.model= "$@"
