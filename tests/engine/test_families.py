"""Each model family, with what sets it apart switched on, trains as its own code does."""

import pytest

from tests.support.plain_loop import assert_same_steps, load_model, train_plainly, with_adapter
from tests.support.ranks import train_bare
from tests.support.tiny import SIZES, VOCABULARY, save_model, tiny_config, token_rows

# Rows have up to 24 tokens and the start-up check 13, so only a real row reaches past this window.
WINDOW = 15
ALTERNATING = ["sliding_attention", "full_attention"]
LLAMA3_ROPE = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LONG_ROPE = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [4.0] * 4}
SHORT_CONTEXT = {"rope_theta": 100.0, "original_max_position_embeddings": 16}
NO_DROPOUT_GPT2 = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
EXPERTS = {"num_local_experts": 5, "num_experts_per_tok": 2}

FAMILIES = {
    "llama": (
        "packed",
        {"rope_parameters": LLAMA3_ROPE | SHORT_CONTEXT, "attention_bias": True, "mlp_bias": True},
    ),
    "mistral": ("packed", {"sliding_window": WINDOW}),
    "qwen2": ("packed", {"use_sliding_window": True, "sliding_window": WINDOW, "layer_types": ALTERNATING}),
    "qwen3": ("packed", {"head_dim": 12, "tie_word_embeddings": True}),
    "gemma2": (
        "packed",
        {
            "head_dim": 8,
            "sliding_window": WINDOW,
            "attn_logit_softcapping": 1.5,
            "final_logit_softcapping": 2.0,
            "query_pre_attn_scalar": 3,
        },
    ),
    "gemma3_text": ("packed", {"head_dim": 8, "sliding_window": WINDOW, "layer_types": ALTERNATING}),
    "cohere": ("packed", {"logit_scale": 0.3, "use_qk_norm": True}),
    "granite": (
        "packed",
        {
            "logits_scaling": 3.0,
            "attention_multiplier": 0.7,
            "embedding_multiplier": 2.0,
            "residual_multiplier": 0.5,
        },
    ),
    "olmo2": ("packed", {}),
    "phi": ("packed", {"partial_rotary_factor": 0.5, "qk_layernorm": True}),
    "gpt2": ("packed", {**NO_DROPOUT_GPT2, "scale_attn_by_inverse_layer_idx": True}),
    "gpt_neox": ("packed", {"use_parallel_residual": True}),
    "mixtral": ("packed", {**EXPERTS, "sliding_window": WINDOW, "output_router_logits": True}),
    "qwen3_moe": ("packed", {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 12}),
    "gpt_oss": ("packed", {**EXPERTS, "head_dim": 8, "sliding_window": WINDOW}),
    "llama4_text": (
        "padded",
        {**EXPERTS, "head_dim": 8, "intermediate_size_mlp": 20, "attention_chunk_size": WINDOW},
    ),
    "bloom": ("padded", {}),
    "lfm2": ("padded", {"layer_types": ["conv", "full_attention"], "block_auto_adjust_ff_dim": False}),
    "mamba": ("padded", {"state_size": 4}),
    "phi3": (
        "single",
        {"rope_parameters": LONG_ROPE | SHORT_CONTEXT, "original_max_position_embeddings": 16},
    ),
}
T5 = {"d_model": 32, "d_ff": 44, "d_kv": 8, "num_layers": 2, "num_heads": 4, "dropout_rate": 0.0}
BART = {
    "d_model": 32,
    "dropout": 0.0,
    "init_std": 0.2,
    "max_position_embeddings": 64,
    "scale_embedding": True,
}
BART |= {f"{side}_{key}": 2 for side in ("encoder", "decoder") for key in ("layers", "attention_heads")}
BART |= {"encoder_ffn_dim": 44, "decoder_ffn_dim": 44}


def check_against_plain_loop(folder, rows, tmp_path, strategy, tuning, **adapter):
    model, settings = load_model(folder), ["lora=null"]
    if tuning == "lora":
        model = with_adapter(model, tmp_path / "adapter", **adapter)
        settings = [f"lora.init_from={tmp_path / 'adapter'}", "parallel.activation_checkpointing=true"]
    config = tiny_config(folder, tmp_path, *settings, f"parallel.strategy={strategy}", "train.batch_size=6")
    run = train_bare(config, rows, 2)
    assert_same_steps(run.steps, train_plainly(model, rows, config))
    return run


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.slow
def test_a_causal_family_equals_the_plain_loop_on_its_stated_path(family, tmp_path):
    layout, settings = FAMILIES[family]
    folder, rows = save_model(tmp_path / "model", family, SIZES, **settings), token_rows(17)
    strategy = ("fsdp", "zero3")[list(FAMILIES).index(family) % 2]
    run = check_against_plain_loop(folder, rows, tmp_path, strategy, "full")
    assert run.plan.path == f"{layout}, loss on targets only"
    assert len(run.notices) == (layout != "packed")


def test_layerdrop_is_switched_off(tmp_path):
    sizes = {"ffn_dim": 44, "word_embed_proj_dim": 32, "dropout": 0.0, "init_std": 0.2}
    folder, rows = save_model(tmp_path / "model", "opt", layerdrop=0.5, **sizes), token_rows(17)
    config = tiny_config(folder, tmp_path, "lora=null")
    assert_same_steps(
        train_bare(config, rows, 2).steps, train_plainly(load_model(folder, layerdrop=0.0), rows, config)
    )


@pytest.mark.parametrize(("family", "strategy"), [("gpt2", "zero3"), ("bloom", "fsdp")])
@pytest.mark.slow
def test_lora_finds_the_linear_layers_of_other_families(family, strategy, tmp_path):
    folder = save_model(tmp_path / "model", family, SIZES, **FAMILIES[family][1])
    check_against_plain_loop(folder, token_rows(17), tmp_path, strategy, "lora")


@pytest.mark.parametrize(
    ("family", "sizes", "strategy", "tuning"),
    [("t5", T5, "fsdp", "lora"), ("t5", T5, "zero3", "full"), ("bart", BART, "fsdp", "full")],
)
@pytest.mark.slow
def test_an_encoder_decoder_equals_the_plain_loop(family, sizes, strategy, tuning, tmp_path):
    folder = save_model(tmp_path / "model", family, sizes, vocab_size=VOCABULARY, decoder_start_token_id=0)
    pairs = zip(token_rows(17), token_rows(17, seed=1, longest=9), strict=True)
    rows = [{"input_ids": source["input_ids"], "labels": target["input_ids"]} for source, target in pairs]
    run = check_against_plain_loop(folder, rows, tmp_path, strategy, tuning)
    assert (run.plan.path, run.notices) == ("padded, loss on targets only", [])


@pytest.mark.parametrize("strategy", ["fsdp", "zero3"])
@pytest.mark.slow
def test_experts_that_get_no_token_on_one_rank_equal_the_plain_loop(strategy, tmp_path):
    sizes = T5 | {"num_decoder_layers": 2, "num_sparse_encoder_layers": 1, "num_sparse_decoder_layers": 1}
    sizes |= {"num_experts": 4, "router_jitter_noise": 0.0, "decoder_start_token_id": 0}
    folder = save_model(tmp_path / "model", "switch_transformers", sizes, vocab_size=VOCABULARY)
    rows = [{"input_ids": [9 + at, 70 + at], "labels": [140 + at, 200 + at]} for at in range(40)]
    config = tiny_config(
        folder, tmp_path, "lora=null", f"parallel.strategy={strategy}", "train.batch_size=20"
    )
    assert_same_steps(train_bare(config, rows, 2).steps, train_plainly(load_model(folder), rows, config))
