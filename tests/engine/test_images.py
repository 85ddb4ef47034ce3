"""Training on images, against a plain loop that gives each example's pixels to the stock model."""

import contextlib
import functools
import types
from unittest import mock

import numpy as np
import pytest
import torch

from rayft.checkpoint.manifest import ShardWritten
from rayft.engine import loop
from rayft.engine.job import Loaded
from rayft.errors import ConfigError, ModelError
from rayft.models.forward import images
from rayft.models.opened import OpenedModel
from rayft.models.tower import Tower
from rayft.run.inputs.model_checks import check_takes_images
from tests.engine.test_fused import counting_lanes
from tests.objectives.plain import prefer_plainly
from tests.support.nf4 import rounded
from tests.support.plain_loop import assert_same_steps, load_model, train_plainly, with_adapter
from tests.support.ranks import QueueReporter, on_ranks, train_bare
from tests.support.tiny import save_model, skeleton_of, tiny_config
from tests.support.tiny_vision import FAMILIES, processed, processed_rows, save_vision_model

PATHS = {
    "smolvlm": ("packed", True, "nowhere"),
    "llava": ("packed", True, "nowhere"),
    "qwen3_vl": ("packed", True, "nowhere"),
    "qwen3_5": ("padded", False, "nowhere"),
    "gemma3": ("packed", False, "everywhere"),
    "gemma4": ("packed", False, "in windows"),
    "mistral3": ("packed", True, "nowhere"),
}
FSDP, ZERO3, UNSHARDED = ["parallel.strategy=fsdp"], ["parallel.strategy=zero3"], ["parallel.reshard=false"]
TIGHT = ["parallel.activation_checkpointing=true", "parallel.micro_batch_tokens=70"]
# Whether the tower is trained, whether under LoRA, and the workers and settings before and after a kill.
STORIES = {
    "smolvlm": (False, True, (3, FSDP), (1, ZERO3 + TIGHT)),
    "llava": (True, False, (1, ZERO3), (3, FSDP + TIGHT)),
    "qwen3_vl": (True, True, (3, ZERO3 + TIGHT), (1, UNSHARDED)),
    "qwen3_5": (False, False, (1, FSDP + TIGHT), (1, ZERO3)),
    "gemma3": (False, False, (1, FSDP), (3, ZERO3)),
    "gemma4": (True, True, (1, ZERO3), (1, FSDP + TIGHT)),
    "mistral3": (True, True, (1, ZERO3), (3, UNSHARDED + TIGHT)),
}


@pytest.fixture(scope="module")
def base_of(tmp_path_factory):
    return functools.cache(lambda family: save_vision_model(tmp_path_factory.mktemp(family), family))


def processor_of(family):
    return FAMILIES[family]()[0]


def stock(base, folder, lora, trains_tower, nf4=False, rank=16):
    """The model for the plain loop, without its own dropout, and the settings that train the same."""
    model, settings = load_model(base), [f"model.train_vision={trains_tower}", "optimizer.eps=1e-4"]
    language = {weight for part in (model.get_decoder(), model.lm_head) for weight in part.parameters()}
    for weight in model.parameters():
        weight.requires_grad_(trains_tower or weight in language)
    for layer in model.get_decoder().modules() if nf4 else ():
        if isinstance(layer, torch.nn.Linear):
            layer.weight.data = rounded(layer.weight)
    if lora:
        linear = [
            name
            for name, layer in model.named_modules()
            if isinstance(layer, torch.nn.Linear) and layer.weight.requires_grad and name != "lm_head"
        ]
        model = with_adapter(model, folder / "prior", target_modules=linear, r=rank)
    model.eval().train = types.MethodType(lambda self, *_: self, model)
    return model, [*settings, f"lora.init_from={folder / 'prior'}" if lora else "lora=null"]


def killed_after_a_save(count, *arguments, on_message, **options):
    """`on_ranks` kills them when the callback raises."""
    saved = []

    def watching(message):
        on_message(message)
        saved.extend([message] * isinstance(message, ShardWritten))
        if len(saved) == count:
            raise InterruptedError

    with contextlib.suppress(InterruptedError):
        on_ranks(count, *arguments, on_message=watching, **options)


def check_story(family, base, folder, trains_tower, lora, before, after):
    model, settings = stock(base, folder, lora, trains_tower)
    settings += ["train.max_steps=4", "checkpoint.every_steps=2"]
    rows, steps = processed_rows(processor_of(family)), []
    for (workers, layout), launch in ((before, killed_after_a_save), (after, on_ranks)):
        config = tiny_config(base, folder, *settings, *layout)
        run = train_bare(config, rows, workers, launch=launch)
        steps += run.steps[:2]
        assert (run.plan.arrangement, run.plan.fused_blocks, run.plan.images_see_ahead) == PATHS[family]
    assert_same_steps(steps, train_plainly(model, rows, config))


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.slow
def test_across_a_kill_and_a_new_layout_it_equals_the_plain_loop(family, base_of, tmp_path):
    """`make image-layouts` has every combination."""
    check_story(family, base_of(family), tmp_path, *STORIES[family])


def test_one_question_over_different_images_equals_the_plain_loop(base_of, tmp_path):
    model, settings = stock(base_of("smolvlm"), tmp_path, lora=True, trains_tower=False, rank=1)
    settings += ["lora.r=1", "name=t2", "train.batch_size=6", "train.max_steps=3"]
    config = tiny_config(base_of("smolvlm"), tmp_path, *settings, *UNSHARDED)
    rows = processed_rows(processor_of("smolvlm"))
    run = train_bare(config, rows, function=counting_lanes)
    assert (run.plan.fused_blocks, run.plan.reuses_prefixes, run.results) == (True, True, [2])
    assert_same_steps(run.steps, train_plainly(model, rows, config))


def counting_encodings(send, job, feed):
    """Those after the start-up check."""

    def hear(message):
        send(message)
        if isinstance(message, Loaded):
            encoded.reset_mock()

    with mock.patch.object(Tower, "_encoded", autospec=True, side_effect=Tower._encoded) as encoded:
        loop.run(job, feed, QueueReporter(hear))
    return encoded.call_count


def pairs_of(family):
    """One question with the same two answers: only the images tell the rows apart."""
    processor = processor_of(family)
    return [
        {side: processed(processor, seeds, "Which?", f"The {side}.") for side in ("chosen", "rejected")}
        for seeds in ([0], [3], [1, 2], [], [], [], [2, 1], [], [6])
    ]


@pytest.mark.parametrize(
    ("name", "family", "trains_tower", "workers", "layout", "encodings"),
    [
        ("dpo", "gemma3", True, 1, FSDP, None),
        ("dpo", "qwen3_vl", False, 1, ZERO3, 5),  # for the reference, both sides and two epochs
        ("simpo", "gemma4", True, 1, UNSHARDED, 4 + 3 + 4),
        ("kto", "llava", True, 2, FSDP, None),
    ],
)
@pytest.mark.slow
def test_preferences_equal_the_plain_loop_and_an_image_is_encoded_once_for_a_pair(
    name, family, trains_tower, workers, layout, encodings, base_of, tmp_path
):
    model, settings = stock(base_of(family), tmp_path, lora=True, trains_tower=trains_tower)
    settings += [f"objective.name={name}", "optimizer.schedule=constant", "train.batch_size=3"]
    config = tiny_config(base_of(family), tmp_path, *settings, "train.max_steps=4", *layout)
    run = train_bare(config, rows := pairs_of(family), workers, function=counting_encodings)
    assert_same_steps(run.steps, prefer_plainly(model, rows, config))
    assert run.plan.reuses_prefixes and encodings in (None, run.results[0])


@pytest.mark.slow
def test_qlora_leaves_the_tower_unquantized(base_of, tmp_path):
    model, settings = stock(base_of("mistral3"), tmp_path, lora=True, trains_tower=True, nf4=True)
    config = tiny_config(base_of("mistral3"), tmp_path, *settings, "lora.quantize_base=nf4")
    rows = processed_rows(processor_of("mistral3"))
    assert_same_steps(train_bare(config, rows).steps, train_plainly(model, rows, config))


def with_plain_positions(send, job, feed):
    def plain(sequences, *_):
        return np.tile(np.concatenate([np.arange(len(one.input_ids)) for one in sequences]), (3, 1))

    with mock.patch.object(images, "_positions_on_axes", plain):
        return loop.run(job, feed, QueueReporter(send))


@pytest.mark.slow
def test_the_check_finds_wrong_positions_for_an_image_and_pads_instead(base_of, tmp_path):
    model, settings = stock(base_of("qwen3_vl"), tmp_path, lora=True, trains_tower=False)
    config, rows = (
        tiny_config(base_of("qwen3_vl"), tmp_path, *settings),
        processed_rows(processor_of("qwen3_vl")),
    )
    run = train_bare(config, rows, function=with_plain_positions)
    assert any(notice.startswith("Examples are padded, since with an image") for notice in run.notices)
    assert_same_steps(run.steps, train_plainly(model, rows, config))


@pytest.mark.parametrize(
    ("setting", "words"),
    [
        ("parallel.sequence=2", "since it runs with its vision tower"),
        ("model.as_text_model=true", "builds only a language model"),
    ],
)
def test_what_cannot_go_with_images_is_refused(setting, words, base_of, tmp_path):
    config = tiny_config(base_of("smolvlm"), tmp_path, setting)
    with pytest.raises(ConfigError, match=words):
        check_takes_images(config, OpenedModel(config.model))


def test_a_tower_that_is_absent_or_has_no_targets_cannot_be_trained(base_of, tmp_path):
    with pytest.raises(ConfigError, match="selects no layer of the vision tower"):
        skeleton_of(
            tiny_config(base_of("smolvlm"), tmp_path, "model.train_vision=true", "lora.targets=[o_proj]")
        )
    with pytest.raises(ModelError, match="has no vision tower"):
        skeleton_of(tiny_config(save_model(tmp_path / "llama"), tmp_path, "model.train_vision=true"))
