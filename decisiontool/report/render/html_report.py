"""A report as one HTML file, with no script and nothing to fetch. Jinja escapes every text."""

from __future__ import annotations

import base64
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime
from importlib import resources
from typing import TYPE_CHECKING, Any

from jinja2 import Environment, StrictUndefined

from decisiontool.escaping import escape_controls, escape_multiline, truncate_line
from decisiontool.report.blocks import PageBlock, Table
from decisiontool.report.pages import comparison, policies

if TYPE_CHECKING:
    from decisiontool.report.report_data import ReportData

_ERRORS_SHOWN = 20


def render(blocks: Iterable[PageBlock], found: ReportData | None = None) -> str:
    environment = Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True)
    environment.filters |= {
        "printable": escape_controls,
        "paragraphs": escape_multiline,
        "shortened": truncate_line,
    }
    environment.tests["table"] = lambda block: isinstance(block, Table)
    source = (resources.files(__package__) / "report.html").read_text(encoding="utf-8")
    return environment.from_string(source).render(
        title=f"Report on {found.board.log.name}" if found and found.board.log else "Report",
        made=f"{datetime.now(UTC):%Y-%m-%d %H:%M} UTC",
        blocks=list(blocks),
        found=found,
        **({} if found is None else _illustrated(found)),
    )


def _illustrated(found: ReportData) -> dict[str, Any]:
    rows = found.rows
    records = [rows.record(row) for row in rows.search()[:_ERRORS_SHOWN]] if rows else []
    return {
        "pictures": list(_pictures(found)),
        "seeds": [comparison.tabulate_recipes(found.points, "accuracy")] if found.points else [],
        "errors": [record for record in records if record.right is False],
        "policies": list(policies.describe_policies(found.policies)) if found.policies else [],
    }


def _pictures(found: ReportData) -> Iterator[dict[str, Any]]:
    from decisiontool.report.render import plotting, report_figures

    for picture in report_figures.list_figures(found):
        image = (
            picture.draw and base64.b64encode(plotting.render_image(picture.draw, "svg")).decode()
        )
        yield vars(picture) | {"image": image}
