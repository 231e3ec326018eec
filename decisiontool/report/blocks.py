"""The blocks that make up a page in any format: tables, charts and paragraphs of plain text."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Self, TypeAlias


@dataclass(frozen=True)
class Cell:
    text: str
    detail: str = ""
    """A secondary figure, such as an interval. A narrow terminal may leave it out."""

    def __str__(self) -> str:
        return f"{self.text} {self.detail}".strip()


@dataclass(frozen=True)
class Column:
    title: str
    numeric: bool = True
    essential: bool = False
    """Whether a narrow terminal keeps the column. It drops the other columns first."""

    @classmethod
    def texts(cls, *titles: str, essential: bool = True) -> list[Self]:
        return [cls(title, numeric=False, essential=essential) for title in titles]

    @classmethod
    def numbers(cls, *titles: str) -> list[Self]:
        """Return numeric columns that a narrow terminal keeps."""
        return [cls(title, essential=True) for title in titles]


@dataclass(frozen=True)
class Table:
    title: str
    columns: Sequence[Column]
    rows: Sequence[Sequence[Cell | str]]
    foldable: bool = False
    """Whether a narrow terminal continues the table below, instead of dropping columns."""

    @property
    def cells(self) -> list[list[Cell]]:
        return [[c if isinstance(c, Cell) else Cell(c) for c in row] for row in self.rows]


MARKERS = "●▲■◆✕○△□"
"""One marker for each series, so that two series never differ only in colour."""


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
    """Whether the series is an estimate."""
    points: bool = False
    """Whether each point is a separate measurement, rather than a sample of a curve."""
    counts: Sequence[int] = ()
    guide: bool = False
    """Whether this is a reference line for the other series."""
    marks: bool = False
    """Whether this only highlights some points of the other series."""


@dataclass(frozen=True)
class Chart:
    title: str
    x: Axis
    y: Axis
    series: Sequence[Series]


PlainBlock: TypeAlias = Table | Chart | str


@dataclass(frozen=True)
class Verbose:
    """A block that a command prints only with --verbose. Saved reports always include it.

    Never use it for a warning, or for an interval or row count that a visible figure needs.
    """

    block: PlainBlock
    brief: PlainBlock | None = None
    """A shorter block to print instead, without --verbose."""


PageBlock: TypeAlias = PlainBlock | Verbose


def select_blocks(page: Iterable[PageBlock], verbose: bool = True) -> list[PlainBlock]:
    """Return the blocks to show, with each `Verbose` one in its full or its brief form."""
    forms = ((b.block if verbose else b.brief) if isinstance(b, Verbose) else b for b in page)
    return [block for block in forms if block is not None]


def has_verbose_blocks(page: Iterable[PageBlock]) -> bool:
    return any(isinstance(block, Verbose) and block.block != block.brief for block in page)


def label(title: str) -> Column:
    """Return a text column that a narrow terminal keeps."""
    return Column(title, numeric=False, essential=True)
