"""What a page is made of, in any format: tables, charts and paragraphs of plain text."""

from collections.abc import Mapping, Sequence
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


MARKERS = "●▲■◆✕○△□"
"""One for each series, so that colour is never all that tells two apart."""


@dataclass(frozen=True)
class Axis:
    title: str
    limits: tuple[float, float] | None = None
    ticks: Mapping[float, str] | None = None
    percent: bool = False
    log: bool = False

    def format_value(self, value: float) -> str:
        return f"{round(100 * value, 1):zg}%" if self.percent else f"{value:z.4g}"


@dataclass(frozen=True)
class Series:
    name: str
    x: Sequence[float]
    y: Sequence[float]
    low: Sequence[float] | None = None
    high: Sequence[float] | None = None
    dashed: bool = False
    """Marks an estimate."""
    points: bool = False
    """Whether each point is a measurement of its own, and not a sample of a curve."""
    counts: Sequence[int] = ()
    guide: bool = False
    """A line to compare the others with."""
    marks: bool = False
    """Points that are singled out on the other series."""


@dataclass(frozen=True)
class Chart:
    title: str
    x: Axis
    y: Axis
    series: Sequence[Series]


PageBlock: TypeAlias = Table | Chart | str


def make_interval_columns(title: str) -> list[Column]:
    return [Column(title, essential=True), Column("95% interval", essential=True)]


def label(title: str) -> Column:
    return Column(title, numeric=False, essential=True)
