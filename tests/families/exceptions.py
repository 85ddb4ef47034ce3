"""What the general rules of shrinking get wrong, by model type."""

_IMAGE_VOCABULARY = {"vocabulary_map": {"<image>": 300, "<|extra_200|>": 301}}

SETTINGS = {
    "chameleon": _IMAGE_VOCABULARY,
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0}, "ffn_config": {"hidden_size": 64}},
    "dots1": {"n_shared_experts": 1},
    "falcon_h1": {"mamba_d_head": 16},
    "gemma4": {"text_config": {"enable_moe_block": True}},
    "mamba2": {"num_heads": 8},
    "mistral4": {"head_dim": 32},
    "nemotron": {"num_key_value_heads": 2},
    "qwen2_5_omni_thinker": {"vision_start_token_id": 310},
    "qwen3_omni_moe_thinker": {"vision_start_token_id": 310},
    "smolvlm": {"vision_config": {"image_size": 128}},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
}
