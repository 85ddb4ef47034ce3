"""What the libraries do once in each process, done once in the process that ranks are forked from."""

import gc
import importlib.util
import warnings

import peft  # noqa: F401
from transformers.conversion_mapping import get_checkpoint_conversion_mapping

import tests.support.ranks  # noqa: F401

get_checkpoint_conversion_mapping("llama")
if importlib.util.find_spec("deepspeed"):  # the GPU tests run without it too
    import deepspeed

    len(deepspeed.ops.__compatible_ops__)
warnings.showwarning = lambda *_, **__: None  # as in a real worker
gc.freeze()
