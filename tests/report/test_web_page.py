import base64
import re
from datetime import datetime, timedelta
from html.parser import HTMLParser
from pathlib import Path
from xml.etree import ElementTree

import pytest

from decisiontool.workflows import activity, board, inspection

FIGURES = {"risk-coverage", "reliability", "n-curve", "noise-sweep", "seed-ranges", "selection"}
FIGURES |= {"confusion", "outcomes"}


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.text, self.images = set(), "", {}
        self.feed(text)

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)
        own = dict(attrs)
        assert own.get("href", "#").startswith("#")
        if "src" in own:
            kind, _, data = own["src"].partition(",")
            assert kind == "data:image/svg+xml;base64"
            self.images[own["alt"]] = "".join(
                ElementTree.fromstring(base64.b64decode(data)).itertext()
            )

    def handle_data(self, data):
        self.text += data


def test_the_page_holds_every_figure_and_the_numbers_of_report(demo, cli, cli_json):
    cli("report", "--output", "r.html", "--figures", "pictures", "--figure-format", "png")
    page = Page(Path("r.html").read_text())
    assert page.images.keys() == FIGURES == {path.stem for path in Path("pictures").glob("*.png")}
    assert Path("pictures/confusion.png").read_bytes().startswith(b"\x89PNG")
    assert not page.tags & {"script", "link", "iframe"}
    for row in cli_json("report")["evaluations"]:
        shown = "{value:.3f} [{low:.3f}, {high:.3f}]".format(**row["metrics"]["accuracy"])
        assert row["head"] + shown in page.text
    assert "(one seed)" in page.images["seed-ranges"]


def test_users_text_stays_text_in_the_page_and_its_figures(hostile, cli):
    source = cli("report", "--format", "html", "--split", "[odd]").stdout
    page = Page(source)
    assert not page.tags & {"script", "i", "u", "b"}
    assert all(text in page.text for text in hostile if "\x1b" not in text)
    assert "\x1b" not in source and "\\x1b[2J" in page.text
    assert "<i>fraud</i> $a_{$" in page.images["confusion"]
    assert "train --n 500" in page.text


def test_an_empty_workspace_gives_a_page_that_says_what_to_run(empty, cli):
    assert "decisiontool demo" in Page(cli("report", "--format", "html").stdout).text
    assert "nothing to draw" in cli("report", "--figures", "pictures", code=2).stderr
    assert "needs a terminal" in cli("dashboard", code=2).stderr


def test_plain_report_draws_the_curves_of_the_heads_named(demo, cli):
    text = cli("report", "--head", "start", "--head", "live").stdout
    plot = text[text.index("Risk against coverage") :].splitlines()
    assert [line.split() for line in plot[-2:]] == [
        ["\u25cf", "start"],
        ["\u25b2", "demo-auto"],
    ]
    top, row = (
        float(plot[1].split("%")[0]) / 100,
        next(i for i, x in enumerate(plot[1:]) if x[71:] == "\u25cf"),
    )
    error = 1 - demo.evaluate("start").metrics["accuracy"].value
    assert top * (1 - row / 9) == pytest.approx(error, abs=top / 18 + 1e-3)
    assert "Unknown head 'nope'" in cli("report", "--head", "nope", code=2).stderr


def test_curves_and_bins_give_back_the_stored_metrics_across_pages(demo, monkeypatch):
    monkeypatch.setattr(inspection, "_SCORES_PER_PAGE", 50)
    monkeypatch.setattr(inspection, "_ROWS_PER_PAGE", 50)
    entry = board.board(demo).entries["start"]
    shape, rows = (each(demo, entry.evaluation) for each in (inspection.shape, inspection.inspect))
    gaps = sum(each.n * abs(each.accuracy.value - each.confidence) for each in shape.bins) / 120
    assert gaps == pytest.approx(entry.metrics["ece"].value)
    assert shape.risk.mean() == pytest.approx(entry.metrics["aurc"].value)
    assert rows.known.mean() == pytest.approx(entry.metrics["accuracy"].value)


def test_activity_read_in_pages_equals_log_stats(empty, add_log, monkeypatch):
    monkeypatch.setattr(activity, "_ROWS_PER_PAGE", 7)
    start = datetime(2026, 3, 1)
    rows = [
        (
            f"s{i}",
            ["cards", "fraud"][i % 2],
            [True, False, None][i % 3],
            {"time": start + timedelta(i)},
        )
        for i in range(40)
    ]
    add_log("desk", rows)
    found, stats = activity.activity(empty, board.board(empty).log), empty.log_stats()
    assert found.unit == stats.period == "week"
    assert [(t.name, t.right, t.wrong, t.pending) for t in found.over_time] == [
        (str(p.start), p.right, p.wrong, p.pending) for p in stats.over_time
    ]


def test_demo_can_run_again_and_leaves_promotion_open(demo, tickets, tiny_profile):
    before = demo.list_runs(), demo.log_stats(), demo.list_policies()
    demo.demo(dataset=str(tickets), n=300, profile=tiny_profile)
    assert (demo.list_runs(), demo.log_stats(), demo.list_policies()) == before
    assert demo.select("demo-auto-s1", promote=True, force=True).promoted


def test_the_dashboard_imports_no_torch_in_any_view(demo, tmp_path):
    import subprocess
    import sys

    script = """
import asyncio, sys
from decisiontool import Workspace
from decisiontool.dashboard.app import Dashboard

async def main():
    app = Dashboard(Workspace())
    async with app.run_test() as pilot:
        for key in "12345678":
            await pilot.press(key)
            while app.view is None or app.view.data is None:
                await pilot.pause(0.05)

asyncio.run(main())
print(*sys.modules)
"""
    done = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, timeout=120
    )
    loaded = set(re.findall(r"(?<!\S)\w+(?!\S)", done.stdout))
    assert "textual" in loaded and not loaded & {"torch", "transformers", "matplotlib", "pandas"}
