"""A tiny random model of any type in transformers, made by shrinking its default config."""

import re

import torch
import transformers
from transformers.models.auto import modeling_auto

from tests.families.exceptions import SETTINGS
from tests.support.tiny import byte_tokenizer

MOST_PARAMETERS = 30_000_000
_VOCABULARY = 320  # rows use the ids below 263, which leaves room for marks such as an image's
_LAYER_COUNT = r"(num_|n_)?(hidden_|encoder_|decoder_)?layers?|depth|num_blocks"
# The first pattern that matches a whole key gives its value.
_SIZES = {
    r".*vocab_size.*": _VOCABULARY,
    r"(mamba_)?d_state|.*state_size|.*lora_rank": 16,
    r"qk_head_dim": 32,
    r".*head_(dim|size)|d_kv|d_head|kv_channels|dim_head": 16,
    r"rotary_dim": 8,
    r"mamba_(n|num)_heads": 8,
    r"mamba_d_head": 16,
    r"mamba_d_ssm": 128,
    r"codebook_dim|adapter_in_dim": 64,
    r"moe_k": 2,
    r"(mamba_)?n_groups|n(um)?_group|topk_group|first_k_dense_replace|num_dense_layers": 1,
    r".*(key_value|kv)_heads|num_query_groups|linear_num_key_heads": 2,
    r".*heads?": 4,
    r".*experts_per_tok(en)?|.*top_?k(_experts)?": 2,
    r"(n|num|moe_num)_(local_|routed_)?experts": 4,
    r".*(moe|expert).*(size|dim)|hidden_size_per_layer_input|laurel_rank": 16,
    r".*(intermediate|ffn|mlp|inner).*(size|dim)(_mlp)?|d_ff|dff|n_inner|d_inner|.*_ff_dim": 48,
    r".*hidden_(size|dim)|d_model|n_embd|.*emb(ed|edding)?_(dim|size)|dim|.*proj(ection)?_dim|lru_width": 64,
    r"sliding_window(_size)?|(mamba_)?chunk_size|attention_window_size": 12,
    r"max_position_embeddings|n_positions|max_seq_len(gth)?": 256,
    r"num_kv_shared_layers": 0,
}
# Some defaults leave these empty, and then cannot run.
_REQUIRED = (
    r"(n|num)_(local_|routed_)?experts|num_experts_per_tok|top_k_experts|moe_intermediate_size|head_dim"
)


def model_types():
    """Each type's class: a wrapper's where it has one."""
    return {
        **modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
        **modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
        **modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
    }


def tiny_architecture(kind):
    default = transformers.AutoConfig.for_model(kind)
    values = _merged(_shrunk(default.to_dict(), iter(range(270, _VOCABULARY))), SETTINGS.get(kind, {}))
    if default.is_encoder_decoder:
        values["decoder_start_token_id"] = 1
    return type(default).from_dict(values)


def save_tiny(kind, folder, architecture=None):
    architecture = architecture or tiny_architecture(kind)
    model_class = getattr(transformers, model_types()[kind])
    with torch.device("meta"):
        count = model_class._from_config(architecture).num_parameters()
    if count > MOST_PARAMETERS:
        raise ValueError(f"it still has {count:,} parameters")
    torch.manual_seed(0)
    model = model_class._from_config(architecture, dtype=torch.float32)
    with torch.no_grad():
        for weight in model.parameters():  # constants would hide a mix-up
            if weight.is_floating_point():
                weight.nan_to_num_(0, 0, 0).add_(torch.randn_like(weight) * 0.05)
    model.save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return str(folder)


def _shrunk(values, free_ids):
    counts = {
        value for key, value in values.items() if re.fullmatch(_LAYER_COUNT, str(key)) and _is_size(value)
    }
    kinds = values.get("layer_types") or values.get("layers_block_type") or []
    # A layer of each kind, in order.
    kept = sorted({0, 1, *(kinds.index(kind) for kind in kinds)})
    small = {}
    for key, value in values.items():
        if key == "per_layer_config" and value:
            own = {int(at): _shrunk(settings, free_ids) for at, settings in value.items()}
            value = {new: own[old] for new, old in enumerate(kept) if old in own}
        elif isinstance(value, dict):
            value = _shrunk(value, free_ids)
        elif isinstance(value, list) and len(value) in {*counts, len(kinds)} - {0, 1, 2, 3}:
            value = [_small(key, value[at], free_ids) for at in kept]
        elif re.fullmatch(_LAYER_COUNT, str(key)) and _is_size(value):
            value = len(kept)
        else:
            value = _small(str(key), value, free_ids)
        small[key] = value
    if (rope := small.get("rope_parameters")) and _has_three_axes(small.get("model_type", ""), rope):
        half = int(8 * (rope.get("partial_rotary_factor") or 1))
        rope["mrope_section"] = [half - half // 3 * 2, half // 3, half // 3]
    if "num_key_value_heads" in values and values["num_key_value_heads"] == values.get("num_attention_heads"):
        small["num_key_value_heads"] = small["num_attention_heads"]
    return small


def _has_three_axes(kind, rope):
    return "mrope_section" in rope or re.search("vl|qwen3_5|glm4v|glm_ocr|omni", kind)


def _small(key, value, free_ids):
    if re.search(r"token_(id|index)s?$", key) and value is not None:
        ends = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 1}
        return ends[key] if key in ends else next(free_ids) if _is_size(value) else value
    if value is None and re.fullmatch(_REQUIRED, key):
        value = 1000
    if _is_size(value):
        return min(value, next((size for name, size in _SIZES.items() if re.fullmatch(name, key)), value))
    return value


def _is_size(value):
    return type(value) is int and value > 0


def _merged(values, changes):
    return values | {
        key: _merged(values[key], new) if isinstance(new, dict) and isinstance(values.get(key), dict) else new
        for key, new in changes.items()
    }
