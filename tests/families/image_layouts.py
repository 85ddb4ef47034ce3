"""`make image-layouts`: each family on 1 and 3 workers and both backends, its tower frozen and trained."""

import pytest

from tests.engine.test_images import FSDP, TIGHT, ZERO3, check_story
from tests.support.tiny_vision import FAMILIES, save_vision_model

LAYOUTS = {"to zero3": ((1, FSDP + TIGHT), (3, ZERO3)), "from fsdp": ((3, FSDP), (1, ZERO3 + TIGHT))}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("trains_tower", [False, True], ids=["frozen", "trained"])
@pytest.mark.parametrize("family", FAMILIES)
def test_across_a_kill_it_equals_the_plain_loop(family, trains_tower, layout, tmp_path):
    lora = (list(FAMILIES).index(family) + list(LAYOUTS).index(layout)) % 2 == 0
    base = save_vision_model(tmp_path / "base", family)
    check_story(family, base, tmp_path, trains_tower, lora, *LAYOUTS[layout])
