"""Prompts with images, against the stock model with the pixels from its own processor."""

import dataclasses

import pytest
import torch

from rayft.config.sections import ModelConfig
from rayft.images import as_png, open_processor
from rayft.models.opened import OpenedModel
from rayft.models.skeleton import build_skeleton
from rayft.sampling.request import Request
from rayft.sampling.sampler import Sampler
from tests.sampling.test_sampler import ids_of, sampled
from tests.support.plain_loop import load_model
from tests.support.stock_vision import asked, stock_logprobs
from tests.support.tiny_vision import FAMILIES, picture, save_vision_model

# The first two have the same ids.
PROMPTS = [([0], "What is it?"), ([3], "What is it?"), ([], "Count."), ([1, 2], "Which is wider?"), ([2], "")]


def loaded(folder, trains_tower=False):
    stock = load_model(folder).eval()
    opened = OpenedModel(ModelConfig(name=folder, train_vision=trains_tower))
    skeleton = build_skeleton(opened, None, with_files=True, with_tower=True)
    skeleton.model.load_state_dict(stock.state_dict(), assign=True)
    return stock, skeleton


def requests_for(inputs, samples):
    return [
        Request(
            made["input_ids"][0].tolist(), tuple(range(samples)), 8, tuple(as_png(picture(n)) for n in own)
        )
        for made, (own, _) in zip(inputs, PROMPTS, strict=True)
    ]


@pytest.mark.parametrize(
    "family",
    [one if one in ("qwen3_vl", "gemma3") else pytest.param(one, marks=pytest.mark.slow) for one in FAMILIES],
)
@torch.no_grad()
def test_answers_are_those_of_generate_and_samples_do_not_depend_on_the_batch(family, tmp_path):
    stock, skeleton = loaded(folder := save_vision_model(tmp_path, family))
    processor, parts = open_processor(folder), skeleton.tower.processor.token_ids
    inputs = [asked(processor, *one) for one in PROMPTS]
    greedy = Sampler(skeleton.model, (), tower=skeleton.tower)
    assert greedy.way(200, has_images=True) == "padded"
    found = ids_of(sampled(greedy, requests_for(inputs, 1)))
    for made, [answer] in zip(inputs, found, strict=True):
        expected = stock.generate(**made, max_new_tokens=8, do_sample=False, eos_token_id=parts)
        assert answer == expected[0, made["input_ids"].shape[1] :].tolist()

    sampler, requests = (
        Sampler(skeleton.model, (), temperature=1.0, tower=skeleton.tower),
        requests_for(inputs, 3),
    )
    together = sampled(sampler, requests)
    assert requests[0].prompt == requests[1].prompt
    assert together[0][0].logprobs != pytest.approx(together[1][0].logprobs, abs=1e-3)
    for made, group in zip(inputs, together, strict=True):
        for one in group:
            assert one.logprobs == pytest.approx(
                stock_logprobs(stock, made, one.token_ids).tolist(), abs=1e-4
            )
    alone = [sampled(sampler, [dataclasses.replace(one, seeds=(2,))])[0] for one in requests]
    assert ids_of(alone) == [group[-1:] for group in ids_of(together)]


def test_a_tower_that_is_trained_sees_an_image_once_for_samples_in_several_batches(tmp_path):
    _, skeleton = loaded(folder := save_vision_model(tmp_path, "llava"), trains_tower=True)
    processor, passes = open_processor(folder), []
    requests = requests_for([asked(processor, *one) for one in PROMPTS], 5)
    sampler = Sampler(skeleton.model, (), temperature=1.0, cache_tokens=128, tower=skeleton.tower)
    sampler.way(128, has_images=True)
    skeleton.model.model.vision_tower.register_forward_hook(lambda *_: passes.append(1))
    sampled(sampler, requests[:2])
    assert len(passes) == 2
