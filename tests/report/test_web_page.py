import base64
from html.parser import HTMLParser
from pathlib import Path
from xml.etree import ElementTree

import pytest

FIGURES = {"risk-coverage", "reliability", "n-curve", "noise-sweep", "seed-ranges", "selection"}
FIGURES |= {"confusion", "outcomes"}


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.text, self.images = set(), "", {}
        self.feed(text)

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        attributes = dict(attrs)
        assert attributes.get("href", "#").startswith("#")
        if "src" in attributes:
            kind, _, data = attributes["src"].partition(",")
            assert kind == "data:image/svg+xml;base64"
            self.images[attributes["alt"]] = "".join(
                ElementTree.fromstring(base64.b64decode(data)).itertext()
            )

    def handle_data(self, data):
        self.text += data


def test_the_page_holds_every_figure_and_the_numbers_of_report(demo_workspace, cli, cli_json):
    cli("report", "--output", "r.html", "--figures", "pictures", "--figure-format", "png")
    page = Page(Path("r.html").read_text())
    assert page.images.keys() == FIGURES == {path.stem for path in Path("pictures").glob("*.png")}
    assert Path("pictures/confusion.png").read_bytes().startswith(b"\x89PNG")
    assert not page.tags & {"script", "link", "iframe"}
    for row in cli_json("report")["evaluations"]:
        figure = "{value:.3f} [{low:.3f}, {high:.3f}]".format(**row["metrics"]["accuracy"])
        assert row["head"] + figure in page.text
    assert "(one seed)" in page.images["seed-ranges"]


def test_users_text_stays_text_in_the_page_and_its_figures(hostile_texts, cli):
    source = cli("report", "--format", "html", "--split", "[odd]").stdout
    page = Page(source)
    assert not page.tags & {"script", "i", "u", "b"}
    assert all(text in page.text for text in hostile_texts if "\x1b" not in text)
    assert "\x1b" not in source and "\\x1b[2J" in page.text
    assert "<i>fraud</i> $a_{$" in page.images["confusion"]
    assert "train --n 500" in page.text


def test_an_empty_workspace_gives_a_page_that_says_what_to_run(workspace, cli):
    assert "decisiontool demo" in Page(cli("report", "--format", "html").stdout).text
    assert "nothing to draw" in cli("report", "--figures", "pictures", code=2).stderr
    assert "needs a terminal" in cli("dashboard", code=2).stderr


def test_plain_report_draws_the_curves_of_the_heads_named(demo_workspace, cli):
    text = cli("report", "--head", "start", "--head", "live").stdout
    plot = text[text.index("Risk against coverage") :].splitlines()
    assert [line.split() for line in plot[-2:]] == [
        ["\u25cf", "start"],
        ["\u25b2", "demo-auto"],
    ]
    top = float(plot[1].split("%")[0]) / 100
    row = next(i for i, line in enumerate(plot[1:]) if line[71:] == "\u25cf")
    error = 1 - demo_workspace.evaluate("start").metrics["accuracy"].value
    assert top * (1 - row / 9) == pytest.approx(error, abs=top / 18 + 1e-3)
    assert "Unknown head 'nope'" in cli("report", "--head", "nope", code=2).stderr
