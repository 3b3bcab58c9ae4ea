"""Settings that make a toy `granitemoehybrid` dense, with multipliers, as the 350M one is."""

GRANITE = {
    "layer_types": ["attention"] * 2,
    "num_local_experts": 0,
    "num_experts_per_tok": 0,
    "mamba_n_heads": 4,
    "shared_intermediate_size": 64,
    "position_embedding_type": "rope",
    "attention_multiplier": 0.1,
    "residual_multiplier": 0.5,
    "logits_scaling": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}
