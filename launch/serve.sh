#!/usr/bin/env bash
# Starts vLLM for one role. Further arguments go to `vllm serve`, and override those given here.
#
#   launch/serve.sh assistant out/paper/models/grpo   # port 8000, for `fimi eval`
#   launch/serve.sh rollouts google/gemma-4-E4B-it    # port 8000, for grpo.rollouts=vllm_server
#   launch/serve.sh customer MiniMaxAI/MiniMax-M2.7 --tensor-parallel-size 4   # port 8001
#   launch/serve.sh judge MiniMaxAI/MiniMax-M2.7 --tensor-parallel-size 4      # port 8002
#
# FORMAT names the model's way of writing calls: gemma4, qwen3, hermes or minimax_m2.
# BIND is the address to listen on; set VLLM_API_KEY too if it is not loopback.
set -euo pipefail

fail() { echo "serve.sh: $1" >&2; exit 2; }

(($# >= 2)) || fail "usage: serve.sh assistant|rollouts|customer|judge MODEL [vllm options]"
role=$1 model=$2
shift 2

case $role in
  assistant | rollouts) port=8000 format=${FORMAT:-gemma4} ;;
  customer) port=8001 format=${FORMAT:-minimax_m2} ;;
  judge) port=8002 format=${FORMAT:-minimax_m2} ;;
  *) fail "no role '$role'; choose assistant, rollouts, customer or judge" ;;
esac

case $format in
  gemma4 | minimax_m2) options=(--tool-call-parser "$format" --reasoning-parser "$format") ;;
  qwen3) options=(--tool-call-parser hermes --reasoning-parser qwen3) ;;
  hermes) options=(--tool-call-parser hermes) ;;
  *) fail "no FORMAT '$format'; choose gemma4, qwen3, hermes or minimax_m2" ;;
esac
options+=(--enable-auto-tool-choice)

if [[ $role == rollouts ]]; then
  # Token ids go in and out, so nothing is parsed. Whoever reaches this port can replace the weights.
  export VLLM_SERVER_DEV_MODE=1
  options=(--logprobs-mode processed_logprobs --weight-transfer-config '{"backend":"nccl"}')
fi

exec vllm serve "$model" --host "${BIND:-127.0.0.1}" --port "$port" "${options[@]}" "$@"
