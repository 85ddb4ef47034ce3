"""The template that a run's tokenizer gets."""

import json

from rayft.config.sections import ModelConfig
from rayft.edition import EDITION, FIRST_EDITION
from rayft.models.opened import OpenedModel
from tests.support.tiny import CHAT_TEMPLATE, save_model


def test_a_processors_template_is_used_except_by_a_run_that_began_without_it(tmp_path):
    model = ModelConfig(name=save_model(tmp_path))
    (tmp_path / "chat_template.jinja").unlink()
    (tmp_path / "chat_template.json").write_text(json.dumps({"chat_template": CHAT_TEMPLATE}))
    assert OpenedModel(model, EDITION).tokenizer.chat_template == CHAT_TEMPLATE
    assert OpenedModel(model, FIRST_EDITION).tokenizer.chat_template is None
