"""What the libraries do once in each process, done once in the process that ranks are forked from."""

import gc
import importlib.util
import warnings

import peft  # noqa: F401
import torch
from transformers.conversion_mapping import get_checkpoint_conversion_mapping

import tests.support.ranks  # noqa: F401

get_checkpoint_conversion_mapping("llama")
# It would question the GPU, which no forked rank could then use.
if importlib.util.find_spec("deepspeed") and not torch.accelerator.is_available():
    import deepspeed

    len(deepspeed.ops.__compatible_ops__)
warnings.showwarning = lambda *_, **__: None  # as in a real worker
gc.freeze()
