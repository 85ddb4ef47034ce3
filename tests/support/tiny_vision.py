"""Tiny random vision-language models with their real processor classes, and generated rows with images."""

import inspect
import json
from pathlib import Path

import numpy as np
import PIL.Image
import torch
import transformers

from rayft.images import as_png, processor_class
from tests.support.tiny import SIZES, byte_tokenizer, write_rows

_TEXT = {**SIZES, "vocab_size": 281, "max_position_embeddings": 512}
_TOWER = {"hidden_size": 16, "intermediate_size": 20, "patch_size": 4, "initializer_range": 0.2}
# With dropout, which a run must turn off.
_SIGLIP = {**_TOWER, "num_hidden_layers": 2, "num_attention_heads": 2, "attention_dropout": 0.1}
_WINDOWS = {"head_dim": 8, "sliding_window": 7, "layer_types": ["sliding_attention", "full_attention"]}


def chat_template(image, takes_strings=True):
    """`image` is what it writes for one. Some real templates write nothing for content that is a string."""
    parts = (
        "{% for part in message.content %}{% if part.type == 'image' %}"
        + image
        + "{% else %}{{ part.text }}{% endif %}{% endfor %}"
    )
    if takes_strings:
        parts = "{% if message.content is string %}{{ message.content }}{% else %}" + parts + "{% endif %}"
    return (
        "{% for message in messages %}<|start|>{{ message.role }}\n" + parts + "<|end|>\n{% endfor %}"
        "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
    )


def tokenizer_with(*tokens, **named):
    """The byte tokenizer with further special tokens. A named one is also an attribute."""
    core = byte_tokenizer().backend_tokenizer
    core.add_special_tokens([*tokens, *named.values()])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, pad_token="<pad>", eos_token="<|end|>", extra_special_tokens=named
    )


def _smolvlm():
    places = [f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2)]
    marks = ["<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>"]
    processor = processor_class("Idefics3Processor")(
        transformers.Idefics3ImageProcessorPil(
            size={"longest_edge": 32}, max_image_size={"longest_edge": 16}
        ),
        tokenizer_with(*marks, *places),
        image_seq_len=4,
        chat_template=chat_template("<image>", takes_strings=False),
    )
    return processor, transformers.Idefics3Config(
        text_config={"model_type": "llama", **_TEXT},
        vision_config={**_SIGLIP, "image_size": 16},
        image_token_id=processor.image_token_id,
    )


def _llava():
    processor = processor_class("LlavaProcessor")(
        transformers.CLIPImageProcessorPil(size={"shortest_edge": 12}, crop_size={"height": 12, "width": 12}),
        tokenizer_with("<image>"),
        patch_size=4,
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,
        chat_template=chat_template("<image>"),
    )
    return processor, transformers.LlavaConfig(
        text_config={"model_type": "llama", **_TEXT},
        vision_config={"model_type": "clip_vision_model", **_SIGLIP, "image_size": 12},
        image_token_index=processor.image_token_id,
    )


def _qwen(kind, text, tower):
    processor = processor_class("Qwen3VLProcessor")(
        transformers.Qwen2VLImageProcessorPil(patch_size=4, size={"shortest_edge": 64, "longest_edge": 1024}),
        tokenizer_with("<|image_pad|>", "<|video_pad|>", "<|vision_start|>", "<|vision_end|>"),
        None,
        chat_template=chat_template("<|vision_start|><|image_pad|><|vision_end|>"),
    )
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [3, 3, 2]}
    marks = [f"{name}_token_id" for name in ("image", "video", "vision_start", "vision_end")]
    sizes = {"depth": 2, "num_heads": 2, "out_hidden_size": 32, "num_position_embeddings": 16}
    return processor, kind(
        text_config={**_TEXT, "rope_parameters": rope, **text},
        vision_config={**_TOWER, **sizes, **tower},
        **{name: getattr(processor, name) for name in marks},
    )


def _qwen3_vl():
    return _qwen(transformers.Qwen3VLConfig, {"head_dim": 16}, {"deepstack_visual_indexes": [0]})


def _qwen3_5():
    heads = {"linear_num_key_heads": 2, "linear_num_value_heads": 2, "head_dim": 64}
    sizes = {"linear_key_head_dim": 8, "linear_value_head_dim": 8}
    layers = {"layer_types": ["linear_attention", "full_attention"]}
    return _qwen(transformers.Qwen3_5Config, heads | sizes | layers, {})


def _gemma3():
    tokenizer = tokenizer_with(boi_token="<boi>", eoi_token="<eoi>", image_token="<soft>")
    processor = processor_class("Gemma3Processor")(
        transformers.Gemma3ImageProcessorPil(size={"height": 24, "width": 24}),
        tokenizer,
        chat_template=chat_template("<boi>"),
        image_seq_length=9,
    )
    return processor, transformers.Gemma3Config(
        text_config={**_TEXT, **_WINDOWS, "query_pre_attn_scalar": 8},
        vision_config={**_SIGLIP, "image_size": 24, "vision_use_head": False},
        mm_tokens_per_image=9,
        **{f"{name}_token_index": getattr(tokenizer, f"{name}_token_id") for name in ("boi", "eoi", "image")},
    )


def _gemma4():
    marks = {f"{name}_token": f"<{name}>" for name in ("boi", "eoi", "boa", "eoa", "audio")}
    tokenizer = tokenizer_with("<|video|>", **marks, image_token="<|image|>")
    processor = processor_class("Gemma4Processor")(
        None,
        transformers.Gemma4ImageProcessorPil(patch_size=4, pooling_kernel_size=2, max_soft_tokens=70),
        tokenizer,
        None,
        chat_template=chat_template("<|image|>"),
        image_seq_length=70,
    )
    by_layer = {"vocab_size_per_layer_input": _TEXT["vocab_size"], "hidden_size_per_layer_input": 8}
    pooling = {"pooling_kernel_size": 2, "position_embedding_size": 160, "standardize": True}
    return processor, transformers.Gemma4Config(
        text_config={
            **_TEXT,
            **_WINDOWS,
            **by_layer,
            "global_head_dim": 16,
            "use_bidirectional_attention": "vision",
        },
        vision_config={**_SIGLIP, **pooling, "num_key_value_heads": 2, "head_dim": 8},
        video_token_id=processor.video_token_id,
        **{f"{name}_token_id": getattr(tokenizer, f"{name}_token_id") for name in ("boi", "eoi", "image")},
        audio_token_id=tokenizer.audio_token_id,
    )


def _mistral3():
    processor = processor_class("PixtralProcessor")(
        transformers.PixtralImageProcessorPil(size={"longest_edge": 32}, patch_size=4),
        tokenizer_with("[IMG]", "[IMG_BREAK]", "[IMG_END]"),
        patch_size=4,
        spatial_merge_size=2,
        chat_template=chat_template("[IMG]"),
    )
    return processor, transformers.Mistral3Config(
        text_config={"model_type": "mistral", **_TEXT, "head_dim": 8, "sliding_window": None},
        vision_config={"model_type": "pixtral", **_SIGLIP, "image_size": 32, "head_dim": 8},
        image_token_index=processor.image_token_id,
    )


FAMILIES = {
    make.__name__.lstrip("_"): make
    for make in (_smolvlm, _llava, _qwen3_vl, _qwen3_5, _gemma3, _gemma4, _mistral3)
}


def save_vision_model(folder, family="smolvlm", seed=0):
    """Write a random model of one of FAMILIES, with its processor, and return the folder as text."""
    processor, architecture = FAMILIES[family]()
    torch.manual_seed(seed)
    model = transformers.AutoModelForImageTextToText.from_config(architecture)
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.ndim == 1 or not parameter.any():  # constants would hide a mix-up, or the image
                parameter.add_(torch.randn_like(parameter) * 0.1)
    model.save_pretrained(folder)
    save_processor(processor, folder)
    return str(folder)


def save_processor(processor, folder):
    """Its own method needs the parts for video and sound, and those need torchvision."""
    processor.tokenizer.save_pretrained(folder)
    processor.image_processor.save_pretrained(folder)
    Path(folder, "chat_template.jinja").write_text(processor.chat_template)
    names = inspect.signature(processor.__init__).parameters.keys() - {"chat_template"}
    settings = {
        name: one for name in sorted(names) if isinstance(one := getattr(processor, name, None), int | str)
    }
    settings["processor_class"] = type(processor).__name__
    Path(folder, "processor_config.json").write_text(json.dumps(settings))


def picture(seed):
    """Noise, in one of a few shapes."""
    height, width = ((24, 24), (16, 40), (32, 16))[seed % 3]
    return PIL.Image.fromarray(np.random.default_rng(seed).integers(256, size=(height, width, 3), dtype="u1"))


def exchange(folder, seeds, question="What is it?", answer="Noise."):
    """A row in TRL's form, with a picture for each seed. They are saved in the folder."""
    for seed in seeds:
        picture(seed).save(Path(folder, f"{seed}.png"))
    asked = [*[{"type": "image"}] * len(seeds), {"type": "text", "text": question}]
    answered = [{"type": "text", "text": answer}]
    return {
        "messages": [{"role": "user", "content": asked}, {"role": "assistant", "content": answered}],
        "images": [f"{seed}.png" for seed in seeds],
    }


def _exchanges():
    """Three steps of four: one question over different images, a step with none, and a mixed one."""
    seeds = [[0], [3], [0], [1, 2], [], [], [], [], [2, 4], [], [], [5]]
    return [
        (own, "What is it?" if own else f"Count to {at}.", f"It is {at**3}.") for at, own in enumerate(seeds)
    ]


def image_rows(folder):
    return [exchange(folder, *one) for one in _exchanges()]


def processed(processor, seeds, question, answer):
    """A row for bare ranks and for the plain loop, whose `inputs` are all from the model's own processor."""
    asked = [
        {"role": "user", "content": [*[{"type": "image"}] * len(seeds), {"type": "text", "text": question}]}
    ]
    text = processor.apply_chat_template(asked, add_generation_prompt=True) + f"{answer}<|end|>"
    pictures = list(map(picture, seeds))
    made = processor(text=[text], images=[pictures] if seeds else None, return_tensors="pt")
    ids, targets = made["input_ids"][0].tolist(), len(answer) + 1
    return {
        "input_ids": ids,
        "labels": [-100] * (len(ids) - targets) + ids[-targets:],
        "images": list(map(as_png, pictures)),
        "inputs": {
            name: one.numpy() for name, one in made.items() if name not in ("input_ids", "attention_mask")
        },
    }


def processed_rows(processor):
    return [processed(processor, *one) for one in _exchanges()]


def write_image_rows(folder):
    return write_rows(Path(folder, "rows.jsonl"), image_rows(folder))
