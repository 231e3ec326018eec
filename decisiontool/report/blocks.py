"""What a page is made of, in any format: tables and paragraphs of plain text."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

# Control characters, and the ones that reorder the text around them.
_UNSAFE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


@dataclass(frozen=True)
class Cell:
    text: str
    detail: str = ""
    """Such as an interval. A narrow terminal may leave it out."""


@dataclass(frozen=True)
class Column:
    title: str
    numeric: bool = True
    essential: bool = False
    """Keeps its place and its details for as long as the width allows."""


@dataclass(frozen=True)
class Table:
    title: str
    columns: Sequence[Column]
    rows: Sequence[Sequence[Cell | str]]

    @property
    def cells(self) -> list[list[Cell]]:
        return [[c if isinstance(c, Cell) else Cell(c) for c in row] for row in self.rows]


Block: TypeAlias = Table | str


def printable(text: str) -> str:
    """With anything that a terminal would obey spelt out instead, as in `\\x1b`."""
    return _UNSAFE.sub(lambda found: found[0].encode("unicode_escape").decode(), text)


def label(title: str) -> Column:
    return Column(title, numeric=False, essential=True)
