"""Writes a page as Markdown. Text is escaped, so that users' text is never read as markup."""

from collections.abc import Iterable

from decisiontool.escaping import escape_markdown
from decisiontool.report.blocks import Chart, PageBlock, Table, select_blocks


def render(blocks: Iterable[PageBlock]) -> str:
    printable = (block for block in select_blocks(blocks) if not isinstance(block, Chart))
    parts = (escape_markdown(b) if isinstance(b, str) else _render_table(b) for b in printable)
    return "\n\n".join(parts) + "\n"


def _render_table(table: Table) -> str:
    rows = [
        [escape_markdown(column.title) for column in table.columns],
        ["--:" if column.numeric else "---" for column in table.columns],
        *([escape_markdown(str(cell)) for cell in row] for row in table.cells),
    ]
    heading = f"### {escape_markdown(table.title)}\n\n" if table.title else ""
    return heading + "\n".join(f"| {' | '.join(row)} |" for row in rows)
