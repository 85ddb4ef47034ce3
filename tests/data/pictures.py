"""Vocabularies with real processors, and rows with images. No model is needed."""

import functools
import io
import tempfile

from rayft.config.sections import ModelConfig
from rayft.models.opened import OpenedModel
from rayft.run.inputs.vocabulary import vocabulary_for
from tests.support.tiny_vision import FAMILIES, picture, save_processor

IMAGE = {"type": "image"}


@functools.cache
def seeing(family="qwen3_vl", template=None):
    """The vocabulary of a tiny model of that family, and the processor that was saved with it."""
    processor, architecture = FAMILIES[family]()
    with tempfile.TemporaryDirectory() as folder:
        save_processor(processor, folder)
        architecture.save_pretrained(folder)
        return vocabulary_for(OpenedModel(ModelConfig(name=folder, chat_template=template))), processor


def png(seed):
    picture(seed).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def write_pictures(folder, count=3):
    folder.mkdir(parents=True, exist_ok=True)
    for seed in range(count):
        (folder / f"{seed}.png").write_bytes(png(seed))


def text(words):
    return {"type": "text", "text": words}


def asking(*seeds, question="What?", answer="Noise."):
    return {
        "prompt": "<image>" * len(seeds) + question,
        "completion": answer,
        "images": [f"{n}.png" for n in seeds],
    }
