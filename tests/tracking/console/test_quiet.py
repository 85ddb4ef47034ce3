import subprocess
import sys

SCRIPT = """
import logging, sys, warnings
from rayft.tracking.console.quiet import quiet_libraries

def make_noise(when):
    from huggingface_hub.utils import logging as hub_logging, tqdm
    hub_logging.get_logger("huggingface_hub.file").error(f"log {when}")
    warnings.simplefilter("always")
    warnings.warn(f"warning {when}")
    list(tqdm(range(2), desc=f"bar {when}"))
    logging.getLogger("mine").warning(f"own {when}")

with quiet_libraries():
    assert not {"ray", "torch", "transformers", "huggingface_hub", "mlflow"} & set(sys.modules)
    make_noise("inside")
make_noise("after")
"""


def noise(**environment):
    command = [sys.executable, "-c", SCRIPT]
    errors = subprocess.run(command, env=environment, capture_output=True, text=True, check=True).stderr
    kinds = ("log", "warning", "bar", "own")
    return {when: [kind for kind in kinds if f"{kind} {when}" in errors] for when in ("inside", "after")}


def test_a_library_first_imported_inside_is_quiet_there_and_as_usual_afterwards():
    assert noise() == {"inside": ["own"], "after": ["log", "warning", "bar", "own"]}


def test_verbose_lets_the_libraries_through():
    assert noise(RAYFT_VERBOSE="1")["inside"] == ["log", "warning", "bar", "own"]
