"""Ray's private API is used in one place. The tests on real clusters show that those uses work."""

import inspect
import re
from pathlib import Path

from ray.train.torch import TorchTrainer

import rayft

PACKAGE = Path(rayft.__file__).parent
PRIVATE = re.compile(r"\bray(\.\w+)*(\._[a-z]| import _[a-z])")


def test_no_other_module_names_a_private_part_of_ray():
    users = {path.parent for path in PACKAGE.rglob("*.py") if PRIVATE.search(path.read_text())}
    assert users == {PACKAGE / "launch" / "private_ray"}


def test_ray_train_still_starts_its_controller_by_the_method_that_rayft_replaces():
    call = re.search(
        r"self\._initialize_and_run_controller\((.*?)\n        \)", inspect.getsource(TorchTrainer.fit), re.S
    )
    assert {"scaling_policy", "failure_policy", "callbacks"} <= set(re.findall(r"(\w+)=", call[1]))
