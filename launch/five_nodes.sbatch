#!/usr/bin/env bash
# The paper's layout: one node trains, two serve the customer and two serve the judge.
# Submit from the checkout, with the environment active; submit again to resume.
# Arguments go to every `fimi` command: sbatch launch/five_nodes.sbatch --set grpo.reward=guarded
#SBATCH --job-name=fimi
#SBATCH --nodes=5
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=8
#SBATCH --exclusive
#SBATCH --mem=0
#SBATCH --time=48:00:00
set -euo pipefail

MODEL=${MODEL:-MiniMaxAI/MiniMax-M2.7}
# shellcheck disable=SC2207  # Host names hold no spaces.
nodes=($(scontrol show hostnames "$SLURM_JOB_NODELIST"))  # This script runs on the first.

# The servers listen on the cluster's network, so they get a key that lasts for this job only.
VLLM_API_KEY=$(python -c 'import secrets; print(secrets.token_hex(16))')
export VLLM_API_KEY

# Each server reads about 220 GB, so fetch it once and give them longer than vLLM's ten minutes.
[[ -d $MODEL ]] || hf download --quiet "$MODEL"
export VLLM_ENGINE_READY_TIMEOUT_S=${VLLM_ENGINE_READY_TIMEOUT_S:-7200}

servers=()
trap 'kill "${servers[@]}" 2>/dev/null || true' EXIT

# Four replicas of four GPUs behind the first node's port.
serve() {
  local role=$1 head=$2 second=$3 address
  address=$(getent ahostsv4 "$head" | awk 'NR == 1 {print $1}')
  local step=(srun --nodes=1 --ntasks=1 --gpus-per-node=8 --cpus-per-task="$SLURM_CPUS_ON_NODE")
  local command=(launch/serve.sh "$role" "$MODEL" --max-model-len 32768 --enable-expert-parallel
    --tensor-parallel-size 4 --data-parallel-size 4 --data-parallel-size-local 2
    --data-parallel-address "$address" --data-parallel-rpc-port 13345)
  BIND=$address "${step[@]}" --nodelist="$head" "${command[@]}" &
  servers+=($!)
  "${step[@]}" --nodelist="$second" "${command[@]}" --headless --data-parallel-start-rank 2 &
  servers+=($!)
}
serve customer "${nodes[1]}" "${nodes[2]}"
serve judge "${nodes[3]}" "${nodes[4]}"

customer=http://${nodes[1]}:8001 judge=http://${nodes[3]}:8002
for url in "$customer" "$judge"; do
  until curl --silent --fail --noproxy '*' --max-time 10 --output /dev/null "$url/health"; do
    for server in "${servers[@]}"; do
      kill -0 "$server" 2>/dev/null || { echo "a server stopped before it was ready" >&2; exit 1; }
    done
    sleep 15
  done
done

export no_proxy=${no_proxy:+$no_proxy,}${nodes[1]},${nodes[3]}
study=(--profile paper --out out/paper
  --set "customer.model=$MODEL" --set "customer.url=$customer/v1"
  --set "judge.model=$MODEL" --set "judge.url=$judge/v1"
  --set customer.key_variable=VLLM_API_KEY --set judge.key_variable=VLLM_API_KEY "$@")
train() {
  accelerate launch --config_file launch/zero3.yaml -m fimi_banking train "$@" "${study[@]}"
}
train grpo --arm grpo
train dpo --arm dpo
train sft --arm control
train sft --arm dpo_control

# Every arm is now finished, so this only evaluates, each arm on a GPU of its own, and draws.
CUDA_VISIBLE_DEVICES=0,1,2,3,4,5,6,7 fimi reproduce --jobs 8 "${study[@]}"
