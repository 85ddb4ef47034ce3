import re
from pathlib import Path

import pytest

import rayft
from tests.docs.recipes import DOCS, recipes

REPOSITORY = DOCS.parent
PAGES = [REPOSITORY / "README.md", REPOSITORY / "CHANGELOG.md", *sorted(DOCS.rglob("*.md"))]


def prose(page):
    return re.sub(r"^```.*?^```$", "", page.read_text(), flags=re.M | re.S)


def links(page):
    """Each as the file that it leads to, and its anchor."""
    found = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page))
    return [((page.parent / path).resolve() if path else page.resolve(), anchor) for path, anchor in found]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), flags=re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_every_link_leads_to_a_file_and_a_heading():
    broken = [
        f"{page.name} to {target.name}#{anchor}"
        for page in PAGES
        for target, anchor in links(page)
        if not target.exists() or (anchor and anchor not in anchors(target))
    ]
    assert broken == []


def test_the_readme_leads_to_every_page():
    linked = {target for target, _ in links(PAGES[0])}
    assert [page.name for page in PAGES[1:] if page.resolve() not in linked] == []


def test_every_page_that_a_message_names_exists():
    sources = "".join(file.read_text() for file in (REPOSITORY / "rayft").rglob("*.py"))
    named = set(re.findall(r"docs/[\w/-]+\.md", sources))
    assert named
    assert [name for name in named if not (REPOSITORY / name).exists()] == []


@pytest.mark.parametrize("name", recipes())
def test_a_recipe_has_a_complete_config(name, tmp_path):
    configs = re.findall(r"^cat > (\S+\.yaml) <<'END'\n(.*?)^END$", recipes()[name], flags=re.M | re.S)
    assert configs
    for file, text in configs:
        Path(tmp_path, file).write_text(text)
        rayft.load_config(tmp_path / file)
