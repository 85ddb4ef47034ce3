from tests.config.reference import PAGE, page


def test_the_config_reference_is_what_the_types_say():
    assert PAGE.read_text() == page(), "Run: python -m tests.config.reference"
