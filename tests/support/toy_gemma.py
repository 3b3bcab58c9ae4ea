"""A randomly initialised Gemma 4 that trains in a second."""

import torch
from transformers import AutoModelForCausalLM, Gemma4Config

from fimi_banking.training.models.toys import toy_model, toy_tokenizer

TOKENIZER = toy_tokenizer("brief")


def small_gemma(tokenizer=TOKENIZER):
    """Like E4B: a vision tower, sliding windows, shared keys, layer embeddings, capped logits."""
    text = toy_model(
        tokenizer,
        "gemma4_text",
        num_hidden_layers=4,
        layer_types=["sliding_attention", "full_attention"] * 2,
        sliding_window=16,
        num_kv_shared_layers=2,
        global_head_dim=16,
        vocab_size_per_layer_input=len(tokenizer),
        hidden_size_per_layer_input=8,
        final_logit_softcapping=30.0,
    ).config
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    vision |= {"position_embedding_size": 16}
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(Gemma4Config(text_config=text, vision_config=vision))
