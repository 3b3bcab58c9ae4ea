# accelerate: a whole copy of the model on each of eight GPUs, for LoRA or a model of up to 3B.
# Precision comes from the profile.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 1
num_processes: 8
machine_rank: 0
gpu_ids: all
rdzv_backend: static
same_network: true
use_cpu: false
