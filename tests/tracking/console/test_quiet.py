import subprocess
import sys

SCRIPT = """
import logging, sys, warnings
from rayft.tracking.console.quiet import quiet_libraries, users_code

def make_noise(when):
    import huggingface_hub.utils as hub
    from tqdm import tqdm
    logger = hub.logging.get_logger("huggingface_hub.file")
    logger.handlers = [logging.FileHandler(sys.argv[1])]
    logger.warning(f"log {when}")
    logger.error(f"error {when}")
    warnings.simplefilter("always")
    warnings.warn_explicit(f"warning {when}", UserWarning, hub.__file__, 1)
    list(hub.tqdm(range(2), desc=f"bar {when}"))
    logging.getLogger("mine").warning(f"my-line {when}")
    warnings.warn(f"my-doubt {when}")
    list(tqdm(range(2), desc=f"my-progress {when}"))

with quiet_libraries():
    with quiet_libraries():
        assert not {"ray", "torch", "transformers", "huggingface_hub", "mlflow"} & set(sys.modules)
    make_noise("inside")
    with users_code():
        make_noise("on_step")
make_noise("after")
"""
CHATTER, REST = ["log", "warning", "bar"], ["error", "my-line", "my-doubt", "my-progress"]


def noise(log_file, **environment):
    command = [sys.executable, "-c", SCRIPT, log_file]
    errors = subprocess.run(command, env=environment, capture_output=True, text=True, check=True).stderr
    moments = ("inside", "on_step", "after")
    return {when: [kind for kind in CHATTER + REST if f"{kind} {when}" in errors] for when in moments}


def test_only_the_libraries_chatter_is_kept_off_the_console_and_only_for_a_while(tmp_path):
    assert noise(tmp_path / "log") == {"inside": REST, "on_step": CHATTER + REST, "after": CHATTER + REST}
    assert "log inside" in (tmp_path / "log").read_text()


def test_verbose_lets_the_libraries_through(tmp_path):
    assert noise(tmp_path / "log", RAYFT_VERBOSE="1")["inside"] == CHATTER + REST
