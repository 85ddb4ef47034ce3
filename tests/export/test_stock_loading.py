"""Stock PEFT and transformers load what rayft writes, and get the loss that the run logged."""

import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file

from rayft.export import full_model
from rayft.export.exporting import export_run
from tests.support.plain_loop import load_model, mean_loss, with_adapter
from tests.support.runs import T5, load_stock, make_run
from tests.support.tiny import VOCABULARY, save_model, token_rows

GPT2 = {"vocab_size": 263, "n_embd": 32, "n_layer": 2, "n_head": 4, "initializer_range": 0.2}
GPT2 |= {"bos_token_id": 1, "eos_token_id": 2}
GPT2 |= dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
BART = {"vocab_size": 263, "d_model": 32, "encoder_layers": 1, "decoder_layers": 1, "init_std": 0.2}
BART |= {"encoder_ffn_dim": 44, "decoder_ffn_dim": 44, "max_position_embeddings": 64}
MODELS = {
    "tied": {"tie_word_embeddings": True},
    "untied": {"tie_word_embeddings": False},
    "gpt2": {"kind": "gpt2", "sizes": GPT2},
    "mixtral": {"kind": "mixtral", "num_local_experts": 3},
    "t5": {"kind": "t5", "sizes": T5},
    "bart": {"kind": "bart", "sizes": BART},
}
ZERO3 = "parallel.strategy=zero3 parallel.activation_checkpointing=true"
ADDED = "model.add_tokens=[<x>,<y>]"


@pytest.mark.parametrize(
    ("kind", "settings", "stays_tied"),
    [
        ("tied", ZERO3, True),
        ("tied", "lora.dora=true lora.rslora=true", True),
        ("tied", "lora.targets=[qkv_proj,o_proj]", True),
        ("tied", "lora.targets=[lm_head,v_proj]", False),
        ("tied", "lora.targets=[embed_tokens]", False),
        ("tied", f"{ADDED} {ZERO3}", True),
        ("untied", ADDED, False),
        ("tied", "lora.train_modules=[norm,lm_head]", True),
        ("gpt2", "lora.dora=true", True),
        ("gpt2", "lora.targets=[c_attn,lm_head]", False),
        ("mixtral", "", False),
        ("mixtral", "lora=null", False),
        ("tied", f"lora=null {ADDED}", True),
        ("t5", "", True),
        ("t5", "lora=null", True),
        ("t5", "lora.targets=[q,lm_head]", False),
        ("bart", "lora.targets=[q_proj,lm_head]", False),
    ],
)
@pytest.mark.slow
def test_final_and_a_merged_export_give_the_logged_loss(tmp_path, monkeypatch, kind, settings, stays_tied):
    monkeypatch.setattr(full_model, "FILE_BYTES", 40_000)  # several files, as a real model has
    model = save_model(tmp_path / "model", **MODELS[kind])
    rows = eval_rows = token_rows(7)  # the loss moves most on what is trained
    if ADDED in settings:
        for row in rows:
            row["input_ids"][-1] = row["labels"][-1] = row["input_ids"][0] = VOCABULARY + 1
    workers = 2 if "zero3" in settings else 1
    run = make_run(tmp_path, model, *settings.split(), rows=rows, eval_rows=eval_rows, workers=workers)
    if ADDED not in settings:  # or else an export that did nothing would pass
        assert mean_loss(load_model(model), eval_rows) != pytest.approx(run.eval_loss, abs=1e-3)

    assert mean_loss(load_stock(run.path / "final"), eval_rows) == pytest.approx(run.eval_loss, abs=1e-5)
    export_run(run.path, tmp_path / "merged", merge=True)
    merged = load_stock(tmp_path / "merged")
    assert mean_loss(merged, eval_rows) == pytest.approx(run.eval_loss, abs=1e-5)
    assert (merged.get_input_embeddings().weight is merged.get_output_embeddings().weight) == stays_tied
    assert json.loads((tmp_path / "merged/config.json").read_text())["tie_word_embeddings"] == stays_tied

    shutil.rmtree(run.path / "checkpoints")
    export_run(run.path, tmp_path / "from-final", merge=True)
    torch.testing.assert_close(
        load_stock(tmp_path / "from-final").state_dict(), merged.state_dict(), rtol=0, atol=0
    )


def test_a_full_zero3_run_gives_the_logged_loss(full_run):
    loss = mean_loss(load_stock(full_run.path / "final"), full_run.eval_rows)
    assert loss == pytest.approx(full_run.eval_loss, abs=1e-5)


def test_experts_are_saved_under_the_names_that_the_base_model_has(tmp_path):
    run = make_run(tmp_path, save_model(tmp_path / "model", **MODELS["mixtral"]))
    export_run(run.path, tmp_path / "out", merge=True)
    found, original = (load_file(tmp_path / name / "model.safetensors") for name in ("out", "model"))
    assert found.keys() == original.keys()


def test_a_small_update_to_bf16_weights_survives_merging(tmp_path):
    base = save_model(tmp_path / "model", initializer_range=0.02)
    load_model(base).to(torch.bfloat16).save_pretrained(base)
    settings = ["model.precision=bf16", "lora.alpha=4", "optimizer.lr=5e-5"]
    run, notices = make_run(tmp_path, base, *settings), []
    layer = "model.layers.0.mlp.up_proj"
    adapter = load_file(run.path / "final/adapter_model.safetensors")
    b, a = (adapter[f"base_model.model.{layer}.lora_{part}.weight"] for part in "BA")
    assert 3e-6 < (b @ a).abs().mean() < 5e-5

    def update_in(folder):
        weights = (
            load_file(tmp_path / name / "model.safetensors")[f"{layer}.weight"] for name in (folder, "model")
        )
        return torch.sub(*(weight.float() for weight in weights))

    export_run(run.path, tmp_path / "default", merge=True, on_notice=notices.append)
    torch.testing.assert_close(update_in("default"), b @ a, rtol=0, atol=1e-8)
    assert transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "default").dtype == torch.float32
    assert not notices
    export_run(run.path, tmp_path / "rounded", merge=True, dtype="bf16", on_notice=notices.append)
    assert (update_in("rounded") == 0).float().mean() > 0.5
    assert "Rounding to bf16" in notices[0]


def test_an_export_needs_neither_the_first_adapter_nor_the_template_file(tmp_path, llama):
    with_adapter(load_model(llama), tmp_path / "first", r=4)
    (template := tmp_path / "template.jinja").write_text(
        "{% for m in messages %}[{{ m.content }}]{% endfor %}"
    )
    run = make_run(tmp_path, llama, f"lora.init_from={tmp_path / 'first'}", f"model.chat_template={template}")
    shutil.rmtree(tmp_path / "first")
    template.unlink()
    export_run(run.path, tmp_path / "out", merge=True)
    assert mean_loss(load_stock(tmp_path / "out"), run.eval_rows) == pytest.approx(run.eval_loss, abs=1e-5)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")
    assert tokenizer.apply_chat_template([{"role": "user", "content": "a"}], tokenize=False) == "[a]"


def test_a_model_without_a_template_is_exported_with_the_one_that_it_learned(tmp_path):
    model = save_model(tmp_path / "model")
    (tmp_path / "model/chat_template.jinja").unlink()
    tokenizer = transformers.AutoTokenizer.from_pretrained(model, bos_token="<|start|>")
    tokenizer.add_bos_token = True
    tokenizer.save_pretrained(model)
    rows = [{"messages": [{"role": "user", "content": "q"}, {"role": "assistant", "content": "a"}]}]
    run = make_run(tmp_path, model, rows=rows, eval_rows=rows)
    exported = transformers.AutoTokenizer.from_pretrained(run.path / "final")
    assert run.eval_rows[0]["input_ids"][0] == tokenizer.bos_token_id
    assert exported.apply_chat_template(rows[0]["messages"])["input_ids"] == run.eval_rows[0]["input_ids"]


def test_an_export_stops_at_the_trained_end_of_turn_token(tmp_path, llama):
    template = "{% for m in messages %}{{ m.role }}: {{ m.content }}<c>{% endfor %}"
    rows = [{"prompt": "q", "completion": "a"}]
    run = make_run(tmp_path, llama, f"model.chat_template={template}", rows=rows, eval_rows=rows)
    export_run(run.path, tmp_path / "out", merge=True)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")
    ends = load_stock(tmp_path / "out").generation_config.eos_token_id
    assert tokenizer.convert_ids_to_tokens(ends) == ["<c>", "<|end|>"]


@pytest.mark.hub
@pytest.mark.slow
def test_flan_t5_keeps_its_own_head_although_its_config_says_tied(tmp_path):
    rows = [{"prompt": "Translate to German: thank you", "completion": "danke"}]
    run = make_run(tmp_path, "google/flan-t5-small", "train.max_steps=1", rows=rows, eval_rows=rows)
    export_run(run.path, tmp_path / "out", merge=True)
    assert mean_loss(load_stock(tmp_path / "out"), run.eval_rows) == pytest.approx(run.eval_loss, abs=1e-4)
    assert "base_model: google/flan-t5-small\n" in (tmp_path / "out/README.md").read_text()
