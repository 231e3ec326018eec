"""Blocks as Markdown, with users' text escaped so that it stays text."""

from collections.abc import Iterable

from decisiontool.escaping import escape_markdown
from decisiontool.report.blocks import Chart, PageBlock, Table


def render(blocks: Iterable[PageBlock]) -> str:
    shown = (block for block in blocks if not isinstance(block, Chart))
    return (
        "\n\n".join(escape_markdown(b) if isinstance(b, str) else _table(b) for b in shown) + "\n"
    )


def _table(table: Table) -> str:
    rows = [
        [escape_markdown(column.title) for column in table.columns],
        ["--:" if column.numeric else "---" for column in table.columns],
        *([escape_markdown(f"{c.text} {c.detail}".strip()) for c in row] for row in table.cells),
    ]
    heading = f"### {escape_markdown(table.title)}\n\n" if table.title else ""
    return heading + "\n".join(f"| {' | '.join(row)} |" for row in rows)
