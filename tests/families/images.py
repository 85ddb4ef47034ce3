"""A tiny model of any image-text type with its own processor classes, trained on images."""

import collections
import inspect
import re

import numpy as np
import torch
import transformers
from transformers.models.auto import image_processing_auto, processing_auto

from rayft.errors import RayftError
from rayft.images import processor_class
from rayft.models.classes import empty_model, vision_parts
from rayft.models.opened import OpenedModel
from tests.families.shrinking import save_tiny, tiny_architecture
from tests.support.plain_loop import assert_same_steps, load_model, mean_loss, train_plainly
from tests.support.ranks import in_this_process, train_bare
from tests.support.tiny import tiny_config
from tests.support.tiny_vision import (
    FAMILIES,
    chat_template,
    picture,
    processed,
    save_processor,
    save_vision_model,
    tokenizer_with,
)

_NAMED = ("image", "video", "audio", "boi", "eoi", "boa", "eoa", "start_image", "end_image", "context_image")
_NAMED += ("vision_start", "vision_end", "vision_bos", "vision_eos", "image_start", "image_end")
_NAMED += ("img_patch", "img_line_break", "tile", "tile_global", "audio_bos", "audio_eos")
_NAMED += ("image_boundary", "image_break", "video_start", "video_end")
# Types that transformers lists no processor for, or one that needs a further package.
_BORROWED = {
    **dict.fromkeys(("qwen3_vl_moe", "cosmos3_omni"), "qwen3_vl"),
    **dict.fromkeys(("glm4v_moe", "glm_ocr", "glmga"), "glm46v"),
    "smolvlm": "idefics3",
}
_MADE_BY_HAND = {"idefics3": "smolvlm", "gemma3": "gemma3", "gemma4": "gemma4", "mistral3": "mistral3"}
_COUNTS = ("image_seq_len", "image_seq_length", "num_image_tokens")
_EXCHANGES = [
    ([0], "What?", "One."),
    ([3], "What?", "Two."),
    ([1, 2], "Which?", "Both."),
    ([], "Why?", "So."),
]
_MOST_TOKENS = 2500
_UNUSED_ID = 319


def image_verdict(kind, folder):
    """`right` with the path, `refused` or `unbuilt` with the cause. A wrong result raises."""
    if not vision_parts(empty_model(tiny_architecture(kind), torch.float32)):
        return {"verdict": "refused", "cause": "it has no tower that runs apart"}
    try:
        base, rows = _saved_with_rows(kind, folder / "seeing")
        model = load_model(base).eval()
        if mean_loss(model, rows[:1]) == mean_loss(model, [rows[0] | {"inputs": rows[1]["inputs"]}]):
            raise ValueError("it does not see the image")
        mean_loss(model, rows[2:])
    except Exception as error:
        return {"verdict": "unbuilt", "cause": " ".join(repr(error).split())[:300]}
    settings = ["lora=null", "model.train_vision=true", "train.batch_size=2", "optimizer.eps=1e-4"]
    config = tiny_config(base, folder, *settings, "name=seeing", "optimizer.lr=1e-3")
    try:
        if not OpenedModel(config.model).processor.treats_images_alone:  # a row with two is then a bad row
            rows[2] = rows[0]
        run = train_bare(config, rows, launch=in_this_process)
    except RayftError as error:
        return {"verdict": "refused", "cause": str(error).replace(base, "the model")}
    model.train = lambda *_: model
    assert_same_steps(run.steps, train_plainly(model, rows, config))
    return {"verdict": "right", "path": "fused" if run.plan.fused_blocks else run.plan.arrangement}


def _saved_with_rows(kind, folder):
    if family := _MADE_BY_HAND.get(kind):
        return save_vision_model(folder, family), [
            processed(FAMILIES[family]()[0], *one) for one in _EXCHANGES
        ]
    architecture = tiny_architecture(kind)
    kind, own_kind = _BORROWED.get(kind, kind), kind
    processor = _processor(kind, architecture, [], {})
    # A second time, with the marks that it turned out to write as tokens.
    spelt = " ".join([processor.tokenizer.decode(_ids(processor)), *map(str, vars(processor).values())])
    marks = sorted(set(re.findall(r"<[\w|/-]{2,32}>|\[[A-Z_]{3,}\]", spelt)))
    processor = _processor(kind, architecture, marks, {})
    image_id = collections.Counter(_ids(processor)).most_common(1)[0][0]
    for key in [key for key in vars(architecture) if re.fullmatch(r"\w+_token_(id|index)", key)]:
        name = re.sub("index$", "id", key)
        own = getattr(processor, name, None) or getattr(processor.tokenizer, name, None) or _UNUSED_ID
        if not key.startswith(("pad", "bos", "eos")):
            setattr(architecture, key, image_id if name == "image_token_id" else own)
    if hasattr(architecture, "visual_indicator_token_ids"):
        architecture.visual_indicator_token_ids = sorted(set(_ids(processor)) - {image_id})[:5]
    base = save_tiny(own_kind, folder, architecture)
    if counts := [name for name in _COUNTS if name in inspect.signature(type(processor).__init__).parameters]:
        processor = _processor(
            kind, architecture, marks, {counts[0]: _tokens_of_a_tile(base, processor, counts[0])}
        )
    save_processor(processor, base)
    rows = [processed(processor, *one) for one in _EXCHANGES]
    if len(rows[2]["input_ids"]) > _MOST_TOKENS:
        raise ValueError("its images are still too large")
    return base, rows


def _processor(kind, architecture, marks, settings):
    """With the defaults of its classes, but for the sizes that the tower's config states."""
    tower, own = architecture.vision_config, processor_class(processing_auto.PROCESSOR_MAPPING_NAMES[kind])
    image_processor = getattr(transformers, image_processing_auto.IMAGE_PROCESSOR_MAPPING_NAMES[kind]["pil"])
    sizes = {name: getattr(tower, name, None) for name in ("patch_size", "temporal_patch_size")}
    sizes["merge_size"] = getattr(tower, "spatial_merge_size", None)
    sizes = {name: one for name, one in sizes.items() if one and getattr(image_processor, name, None)}
    if edge := int(np.ravel(getattr(tower, "image_size", None) or 0)[0]):
        square = {"height": edge, "width": edge}
        if getattr(image_processor, "crop_size", None):
            sizes["crop_size"] = square
        if "height" in (getattr(image_processor, "size", None) or ()):
            sizes["size"] = square
        if getattr(image_processor, "max_image_size", None):
            sizes |= {"size": {"longest_edge": 2 * edge}, "max_image_size": {"longest_edge": edge}}
    strategy = getattr(architecture, "vision_feature_select_strategy", None)
    given = {
        "patch_size": getattr(tower, "patch_size", None),
        "spatial_merge_size": getattr(architecture, "spatial_merge_size", None),
        "vision_feature_select_strategy": strategy,
        "num_image_tokens": 729,
        "num_additional_image_tokens": int("clip" in tower.model_type),
    }
    takes = inspect.signature(own.__init__).parameters
    parts = dict.fromkeys(own.get_attributes()) | {
        "image_processor": image_processor(**sizes),
        "tokenizer": tokenizer_with(*marks, **{f"{name}_token": f"<{name}>" for name in _NAMED}),
    }
    processor = own(**parts, **{key: one for key, one in (given | settings).items() if key in takes and one})
    processor.chat_template = chat_template(f"{processor.image_token}\n")
    return processor


def _made(processor):
    return processor(text=[processor.image_token], images=[[picture(0)]], return_tensors="pt")


def _ids(processor):
    return _made(processor)["input_ids"][0].tolist()


@torch.no_grad()
def _tokens_of_a_tile(base, processor, setting):
    """Some processors are told how many tokens the tower makes, and their defaults do not fit its own."""
    model, made = load_model(base), _made(processor)
    encode = model.base_model.get_image_features
    taken = {name: one for name, one in made.items() if name in inspect.signature(encode).parameters}
    rows = sum(part.numel() // part.shape[-1] for part in encode(**taken, return_dict=True).pooler_output)
    return getattr(processor, setting) * rows // int((made["input_ids"] == model.config.image_token_id).sum())
