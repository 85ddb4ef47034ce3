"""Makes runs with the real `rayft train`: paused midway, with their prepared shards, and once more unbroken.

A committed folder is never made again: it stands for users' runs. At a release, add one:

    python -m tests.release.make_prepared_runs tests/release/stored/NEW_VERSION [RUN ...]

Each run takes about a minute.
"""

import json
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import transformers

from tests.release.folders import ROOT, logged_steps, replace_in_text_files
from tests.support.plain_loop import assert_same_steps
from tests.support.runs import command
from tests.support.tiny import SIZES, byte_tokenizer, write_rows

TEXT = SIZES | {"hidden_size": 16, "intermediate_size": 20, "num_attention_heads": 2}
TEXT |= {"num_key_value_heads": 1, "head_dim": 8, "tie_word_embeddings": True}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "num_hidden_layers": 1}
MOST_PARAMETERS = 100_000
KEPT_KEYS = ("step", "epoch", "loss", "grad_norm", "lr", "eval_loss")
KEPT_KEYS += ("examples", "tokens", "target_tokens", "batch_digest")

KEEPS_THOUGHTS = (
    "{% for m in messages %}<|start|>{{ m.role }}\n"
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}"
    "{{ m.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
# Its prompt opens a thought, yet no rendered answer has one.
DROPS_THOUGHTS = (
    "{% for m in messages %}<|start|>{{ m.role }}\n"
    "{{ m.content.rpartition('</think>')[2] }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n<think>{% endif %}"
)


def save(root, kind, auto=transformers.AutoModelForCausalLM, **settings):
    architecture = transformers.AutoConfig.for_model(kind, **settings)
    with torch.device("meta"):  # a part of the config that is left out gets its full size
        assert auto.from_config(architecture).num_parameters() < MOST_PARAMETERS
    torch.manual_seed(0)
    model = auto.from_config(architecture)
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.ndim == 1:  # norms and biases start as constants, which would hide a mix-up
                parameter.add_(torch.randn_like(parameter) * 0.1)
    model.save_pretrained(root / "model")
    byte_tokenizer().save_pretrained(root / "model")


def turn(number, thought=None):
    answer = {"role": "assistant", "content": f"It is {number + number * number}."}
    steps = f"{number} times {number + 1}"
    if thought == "field":
        answer["reasoning_content"] = steps
    elif thought == "inline":
        answer["content"] = f"<think>{steps}</think>{answer['content']}"
    return [{"role": "user", "content": f"{number} plus {number * number}?"}, answer]


def conversations(root, thoughts=(None,)):
    """Ten rows to train on, so that an epoch ends with a short step. Every third has two turns."""
    rows = []
    for number in range(13):
        thought = thoughts[number % len(thoughts)]
        earlier = turn(number + 20, thought) if number % 3 == 0 else []
        rows.append({"messages": earlier + turn(number, thought)})
    train, held_out = write_rows(root / "train.jsonl", rows[:10]), write_rows(root / "eval.jsonl", rows[10:])
    return [f"data.train={train}", f"data.eval={held_out}"]


def mixed_sources(root):
    """All weights are trained, so the decay reaches norms and biases."""
    save(root, "llama", **TEXT | {"attention_bias": True, "num_hidden_layers": 1})
    write_rows(root / "chat.jsonl", [{"messages": turn(number)} for number in range(5)])
    write_rows(root / "notes.jsonl", [{"text": f"Shelf {n} holds {n * 7} jars."} for n in range(6)])
    (root / "pairs.csv").write_text("ask,reply\n" + "".join(f"Twice {n}?,{2 * n}\n" for n in range(10)))
    sources = [
        {"path": f"{root}/chat.jsonl", "weight": 3},
        {"path": f"{root}/pairs.csv", "weight": 1.5, "columns": {"prompt": "ask", "completion": "reply"}},
        {"path": f"{root}/notes.jsonl"},
    ]
    data = [f"data.train={json.dumps(sources)}", "data.eval_fraction=0.2"]
    return [*data, "lora=null", "parallel.strategy=zero3", "optimizer.weight_decay=0.5"]


def dropout_and_added_tokens(root):
    """The masks follow the layout, so none of it is left to `auto`. A worker takes several passes."""
    save(root, "llama", **TEXT)
    layout = ["micro_batch_tokens=160", "activation_checkpointing=false", "reshard=true"]
    return [
        *conversations(root, ["field", "field", None, "field"]),
        *(f"parallel.{one}" for one in layout),
        f"model.chat_template={KEEPS_THOUGHTS}",
        "model.add_tokens=[<think>,</think>]",
        "lora.dropout=0.2",
        "optimizer.weight_decay=0.5",
    ]


def dropped_thoughts(root):
    save(root, "llama", **TEXT)
    return [*conversations(root, ["inline", "field"]), f"model.chat_template={DROPS_THOUGHTS}"]


def experts_nf4(root):
    """Rows of 64: bitsandbytes' AVX-512 kernel misreads shorter ones."""
    sizes = {"hidden_size": 64, "head_dim": 32, "moe_intermediate_size": 64, "num_experts": 3}
    save(root, "qwen3_moe", **TEXT | EXPERTS | sizes)
    return [*conversations(root), "lora.quantize_base=nf4"]


def experts_adapted(root):
    """PEFT takes `down_proj` to mean the routed experts' too."""
    sizes = {"moe_intermediate_size": 12, "shared_expert_intermediate_size": 20}
    save(root, "qwen2_moe", **TEXT | EXPERTS | sizes)
    return [*conversations(root), "lora.targets=[o_proj,down_proj]"]


def gemma3(root):
    text = TEXT | {"sliding_window": 15, "layer_types": ["sliding_attention", "full_attention"]}
    vision = {"hidden_size": 8, "intermediate_size": 12, "num_hidden_layers": 1, "num_attention_heads": 2}
    vision |= {"image_size": 8, "patch_size": 4, "vision_use_head": False}
    tokens = {"boi_token_index": 4, "eoi_token_index": 5, "image_token_index": 6, "mm_tokens_per_image": 4}
    auto = transformers.AutoModelForImageTextToText
    save(root, "gemma3", auto, text_config=text, vision_config=vision, initializer_range=0.2, **tokens)
    return [*conversations(root), "optimizer.weight_decay=0.5"]


def qwen3_5(root):
    rope = {"rope_type": "default", "rope_theta": 10000.0, "partial_rotary_factor": 0.5}
    rope |= {"mrope_section": [2, 1, 1], "mrope_interleaved": True}
    text = TEXT | {"head_dim": 16, "rope_parameters": rope, "tie_word_embeddings": False}
    text |= {"layer_types": ["linear_attention", "full_attention"]}
    text |= {"linear_key_head_dim": 8, "linear_value_head_dim": 8}
    text |= {"linear_num_key_heads": 1, "linear_num_value_heads": 2}
    vision = {"depth": 1, "hidden_size": 8, "intermediate_size": 12, "num_heads": 2, "patch_size": 4}
    vision |= {"out_hidden_size": 16, "num_position_embeddings": 16}
    tokens = {"video_token_id": 3, "vision_start_token_id": 4, "vision_end_token_id": 5, "image_token_id": 6}
    auto = transformers.AutoModelForImageTextToText
    save(root, "qwen3_5", auto, text_config=text, vision_config=vision, **tokens)
    return conversations(root)


RUNS = [mixed_sources, dropout_and_added_tokens, dropped_thoughts, experts_nf4, experts_adapted]
RUNS += [gemma3, qwen3_5]


def settings_for(run, root):
    shared = ["name=run", f"storage={root}/storage", f"model.name={root}/model", "model.precision=fp32"]
    shared += ["seed=7", "lora.r=2", "lora.alpha=4", "parallel.workers=2"]
    shared += ["train.batch_size=4", "train.max_steps=8", "train.eval_every=4"]
    shared += ["optimizer.lr=1e-2", "optimizer.eps=1e-6", "optimizer.warmup_steps=1"]
    return [*shared, *run(root)]


def train(*settings):
    subprocess.run([Path(sys.executable).with_name("rayft"), "train", *settings], check=True)


def previewed(*settings):
    result = command("data", "preview", "--json", *settings)
    assert result.exit_code == 0, result.stderr
    return [json.loads(line) for line in result.stdout.splitlines()]


def eval_rows(root, settings):
    if (root / "eval.jsonl").exists():
        return previewed(*settings, f"data.train={root}/eval.jsonl")
    trained_on = previewed(*settings)
    return [row for row in previewed(*settings, "data.eval_fraction=null") if row not in trained_on]


def make(run, target):
    with tempfile.TemporaryDirectory() as temporary:
        root = Path(temporary)
        settings = settings_for(run, root)
        rows = eval_rows(root, settings)
        assert rows
        train(*settings, "train.stop_after_step=4")
        train(*settings, "name=unbroken")
        unbroken = logged_steps(root / "storage/unbroken")
        assert_same_steps(logged_steps(root / "storage/run"), unbroken[:4], 1e-6)
        steps = [{key: step[key] for key in KEPT_KEYS if key in step} for step in unbroken]
        (root / "expected-run.json").write_text(json.dumps({"steps": steps, "eval_rows": rows}) + "\n")
        shutil.copytree(root, target, ignore=lambda _, names: [name for name in names if is_left_out(name)])
    replace_in_text_files(target, {temporary: ROOT, f'"{socket.gethostname()}"': '"host"'})
    for path in target.rglob("*"):
        assert path.is_dir() or temporary.encode() not in path.read_bytes(), path


def is_left_out(name):
    return name != ".shards" and name.startswith((".", "mlflow.db", "unbroken"))


if __name__ == "__main__":
    for run in RUNS:
        if run.__name__ in sys.argv[2:] or not sys.argv[2:]:
            make(run, Path(sys.argv[1], run.__name__))
