"""The ways to run a peer. None changes which examples make up a step."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Setting:
    micro_batch: int = 1  # examples in a pass; with packing, their mean number
    by_length: bool = False  # sort each step's examples, which spares most padding
    padding_free: bool = False
    packing: bool = False  # TRL only
    few_shapes: bool = False  # pad to a multiple of 128: cuDNN plans attention anew for each shape
    checkpointing: bool = False
    compile: bool = False

    def __str__(self) -> str:
        return ",".join([f"micro-batch={self.micro_batch}", *(f for f in FLAGS if getattr(self, FLAGS[f]))])

    @classmethod
    def parse(cls, text: str) -> "Setting":
        size, *flags = text.split(",")
        size = size.removeprefix("micro-batch=")
        if not size.isdigit() or int(size) < 1 or set(flags) - set(FLAGS):
            raise ValueError(f"{text!r} is not micro-batch=N followed by any of ,{' ,'.join(FLAGS)}")
        return cls(int(size), **{FLAGS[flag]: True for flag in flags})


FLAGS = {field.name.replace("_", "-"): field.name for field in dataclasses.fields(Setting)[1:]}


def candidates(peer: str, sizes: Sequence[int], lengths_vary: bool, on_cpu: bool) -> list[Setting]:
    settings = []
    for size in sizes:
        pads = lengths_vary and size > 1
        settings.append(Setting(size, by_length=pads))
        if pads:
            settings.append(Setting(size, padding_free=True))
        if pads and peer == "trl":
            settings.append(Setting(size, packing=True))
        if lengths_vary and peer == "trainer" and not on_cpu:  # TRL does so by itself where it helps
            settings.append(Setting(size, by_length=pads, few_shapes=True))
    return settings
