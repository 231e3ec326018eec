import re
import runpy
from pathlib import Path

ROOT = Path(__file__).parents[1]
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")]


def test_the_references_are_those_that_the_code_gives():
    for path, text in runpy.run_path(str(ROOT / "docs/generate_reference.py"))["pages"]().items():
        assert path.read_text(encoding="utf-8") == text, "run: make docs"


def test_the_plugin_guide_shows_the_example_as_it_is():
    guide = (ROOT / "docs/reference/plugins.md").read_text(encoding="utf-8")
    shown = re.search(r"```python\n(.*?)```", guide, re.S)[1]
    assert shown in (ROOT / "examples/plugin/decisiontool_example/smoothed.py").read_text()


def test_every_link_leads_somewhere():
    def anchors(page):
        titles = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.M)
        return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}

    dead = []
    for page in PAGES:
        for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", page.read_text(encoding="utf-8")):
            name, _, anchor = link.partition("#")
            target = page.parent / name if name else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                dead.append((page.name, link))
    assert dead == []
