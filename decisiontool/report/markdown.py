"""Blocks as Markdown, with users' text escaped so that it stays text."""

import re
from collections.abc import Iterable

from decisiontool.report.blocks import Block, Table, printable

# An underscore inside a word is no emphasis, and a bracket is no link until `(` or `[` follows.
_SPECIAL = re.compile(r"[\\`*<>|&~#$]|(?<![^\W_])_|_(?![^\W_])|\](?=[(\[:])")


def render(blocks: Iterable[Block]) -> str:
    return "\n\n".join(_escaped(b) if isinstance(b, str) else _table(b) for b in blocks) + "\n"


def _escaped(text: str) -> str:
    return _SPECIAL.sub(r"\\\g<0>", printable(text))


def _table(table: Table) -> str:
    rows = [
        [_escaped(column.title) for column in table.columns],
        ["--:" if column.numeric else "---" for column in table.columns],
        *([_escaped(f"{c.text} {c.detail}".strip()) for c in row] for row in table.cells),
    ]
    heading = f"### {_escaped(table.title)}\n\n" if table.title else ""
    return heading + "\n".join(f"| {' | '.join(row)} |" for row in rows)
