# accelerate: full training with DeepSpeed ZeRO-3 on one node of eight GPUs.
# Batch sizes, accumulation and clipping are left unset, so DeepSpeed takes them from the profile.
compute_environment: LOCAL_MACHINE
distributed_type: DEEPSPEED
mixed_precision: bf16
num_machines: 1
num_processes: 8
machine_rank: 0
rdzv_backend: static
same_network: true
use_cpu: false
deepspeed_config:
  zero_stage: 3
  zero3_init_flag: false  # Every process loads whole weights, which are hashed before sharding.
  zero3_save_16bit_model: true  # Or a checkpoint would hold no weights that transformers can load.
  offload_optimizer_device: none
  offload_param_device: none
  deepspeed_multinode_launcher: standard
