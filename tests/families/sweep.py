"""`make families`: every model type in the installed transformers, each in a process of its own.

python -m tests.families.sweep [--resume] [--minutes N] [TYPE ...]

Results gather in `build/families.json`, and `--resume` tries only the types that it lacks.
Once it has every type, it is written into `docs/reference/models.md`.
"""

import argparse
import contextlib
import functools
import gc
import json
import math
import multiprocessing
import os
import re
import resource
import signal
import sys
import tempfile
import time
import traceback
import warnings
from pathlib import Path

import torch
import transformers
from transformers.models.auto import modeling_auto

from rayft.errors import RayftError
from tests.families.checking import check_family, check_stock, has_own_noise
from tests.families.images import image_verdict
from tests.families.page import write_page
from tests.families.shrinking import model_types, save_tiny
from tests.support.ranks import in_this_process, on_ranks
from tests.support.tiny import skeleton_of, tiny_config

RESULTS = Path("build/families.json")
_PATIENCE_S = 60
_MOST_BYTES = 6 << 30


def verdict_on(kind, folder):
    base = str(folder / "base")
    try:
        save_tiny(kind, base)
        reads_ahead = check_stock(base)
    except Exception as error:
        if not re.search("pixel_values|image_embeds", str(error)):
            return _refusal(base, folder) or _verdict("unbuilt", error)
        reads_ahead = False  # it needs images, and must be refused
    try:
        run = check_family(
            base, folder, launch=in_this_process, launch_two=functools.partial(on_ranks, start="fork")
        )
        assert not reads_ahead, "it was trained, though its tokens see those after them"
        sees = kind in modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
        images = image_verdict(kind, folder) if sees else {}
    except RayftError as error:
        return _verdict("refused", str(error).replace(base, "the model"))
    except Exception as error:
        return _verdict("wrong" if isinstance(error, AssertionError) else "crashed", error)
    skeleton = skeleton_of(tiny_config(base, folder))
    path = "fused" if run.plan.fused_blocks else run.plan.path.partition(",")[0]
    notices = run.notices + skeleton.notices
    return {
        "verdict": "right",
        "path": path,
        "notices": notices,
        "has_noise": has_own_noise(base),
        "images": images,
    }


def _refusal(base, folder):
    try:
        if Path(base, "config.json").exists():
            skeleton_of(tiny_config(base, folder))
    except RayftError as error:
        return _verdict("refused", str(error).replace(base, "the model"))


def _verdict(name, cause):
    trace = traceback.format_exc(limit=-3) if isinstance(cause, Exception) else None
    return {"verdict": name, "cause": " ".join(str(cause).split())[:400], "trace": trace}


def _in_a_child(kind, folder):
    os.setpgrp()  # so that its ranks end with it
    resource.setrlimit(resource.RLIMIT_DATA, (_MOST_BYTES, _MOST_BYTES))
    (folder / "verdict.json").write_text(json.dumps(verdict_on(kind, folder)))
    os._exit(0)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kinds", nargs="*")
    parser.add_argument("--resume", action="store_true")
    parser.add_argument(
        "--minutes", type=float, default=math.inf, help="after which no further type is begun"
    )
    options = parser.parse_args()
    deadline = time.monotonic() + 60 * options.minutes
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as temporary:
        verdict_on("llava", Path(temporary))  # what is imported on first use is then there for every fork
    gc.freeze()
    RESULTS.parent.mkdir(exist_ok=True)
    results = (
        json.loads(RESULTS.read_text()) if (options.kinds or options.resume) and RESULTS.exists() else {}
    )
    for kind in options.kinds or sorted(model_types().keys() - results.keys()):
        if time.monotonic() > deadline:
            break
        with tempfile.TemporaryDirectory() as temporary:
            child = multiprocessing.get_context("fork").Process(
                target=_in_a_child, args=(kind, Path(temporary))
            )
            child.start()
            try:
                child.join(_PATIENCE_S)
            finally:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(child.pid, signal.SIGKILL)
            found = Path(temporary, "verdict.json")
            results[kind] = (
                json.loads(found.read_text()) if found.exists() else _verdict("crashed", "no answer")
            )
        shown = (results[kind].get(key) for key in ("verdict", "path", "cause", "images"))
        print(kind, *filter(None, shown), flush=True)
        RESULTS.write_text(json.dumps(results, indent=1))
    if faults := [kind for kind, result in results.items() if result["verdict"] in ("wrong", "crashed")]:
        sys.exit(f"Wrong or crashed: {' '.join(faults)}. {RESULTS} has the details.")
    if results.keys() >= model_types().keys():
        write_page(results)


if __name__ == "__main__":
    main()
