"""What a page is made of, in any format: tables and paragraphs of plain text."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias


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
    foldable: bool = False
    """Whether a narrow terminal continues its columns in another table, and drops none."""

    @property
    def cells(self) -> list[list[Cell]]:
        return [[c if isinstance(c, Cell) else Cell(c) for c in row] for row in self.rows]


Block: TypeAlias = Table | str


def with_interval(title: str) -> list[Column]:
    return [Column(title, essential=True), Column("95% interval", essential=True)]


def label(title: str) -> Column:
    return Column(title, numeric=False, essential=True)
