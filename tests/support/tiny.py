"""Tiny random models and generated data. A large initial scale shows a wrong mask or position."""

import json
import random
from pathlib import Path

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from rayft.config.sections import USUAL_LORA
from rayft.models.opened import OpenedModel
from rayft.models.skeleton import build_skeleton

VOCABULARY = 263  # odd, like the other sizes, so that no world size divides it
CHAT_TEMPLATE = (
    "{% for message in messages %}<|start|>{{ message.role }}\n{{ message.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 44,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "initializer_range": 0.2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}


def byte_tokenizer():
    specials = ["<pad>", "<|start|>", "<|end|>", "<unk>", "<a>", "<b>", "<c>"]
    pieces = specials + sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    core.add_special_tokens(specials)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, pad_token="<pad>", eos_token="<|end|>", chat_template=CHAT_TEMPLATE
    )


def save_model(folder, kind="llama", sizes=SIZES, **settings):
    """Write a random model of that transformers type, with a tokenizer, and return the folder as text."""
    architecture = transformers.AutoConfig.for_model(kind, **{**sizes, **settings})
    seq2seq = architecture.is_encoder_decoder
    torch.manual_seed(0)
    model = (
        transformers.AutoModelForSeq2SeqLM if seq2seq else transformers.AutoModelForCausalLM
    ).from_config(architecture)
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.ndim == 1:  # norms and biases start as constants, which would hide a mix-up
                parameter.add_(torch.randn_like(parameter) * 0.1)
    model.save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return str(folder)


def token_rows(count, seed=0, longest=24):
    """Pre-tokenized rows of varied lengths, each with a prompt that carries no loss."""
    generator = random.Random(seed)
    rows = []
    for _ in range(count):
        ids = [generator.randrange(7, VOCABULARY) for _ in range(generator.randint(4, longest))]
        prompt = generator.randint(1, len(ids) - 1)
        rows.append({"input_ids": ids, "labels": [-100] * prompt + ids[prompt:]})
    return rows


def rows_that_begin_alike(count):
    """With a common beginning, branches after it, a repeated row, and one that is another's beginning."""
    rows = token_rows(count - 2)
    for index, row in enumerate(rows):
        beginning = [9, 8, 7, 9, 30, 20 + index % 2, 40]
        row["input_ids"] = beginning + row["input_ids"]
        row["labels"] = (beginning if index % 3 == 0 else [-100] * len(beginning)) + row["labels"]
    return [rows[0], {key: values[:6] for key, values in rows[0].items()}, *rows]


def write_rows(path, rows):
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def tiny_settings(model, storage, data="unused"):
    """Overrides for a short fp32 run whose losses move enough to show a wrong update."""
    return [
        f"model.name={model}",
        f"storage={storage}",
        f"data.train={data}",
        "name=tiny",
        "model.precision=fp32",
        "train.batch_size=4",
        "optimizer.lr=3e-3",
        # At the default, Adam turns the rounding noise of a zero gradient into a full-size update.
        "optimizer.eps=1e-6",
    ]


def tiny_config(model, storage, *overrides):
    """`auto` would never shard so small a model, and sharding is what most tests are about."""
    from rayft.config.loading import load_config  # it needs pydantic, which the GPU tests do without

    usual = [f"lora.{key}={value}" for key, value in USUAL_LORA.items()]  # the engine inherits none
    return load_config(None, [*tiny_settings(model, storage), "parallel.reshard=true", *usual, *overrides])


def skeleton_of(config, dtype=torch.float32):
    return build_skeleton(OpenedModel(config.model), config.lora, dtype)


def checked_model(config):
    from rayft.run.inputs.model_checks import check_model

    return check_model(config, OpenedModel(config.model))
