"""The file format contract."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Any, BinaryIO, ClassVar, NamedTuple

from decisiontool.errors import InputError
from decisiontool.events import OnEvent, ignore_event

ROWS_PER_BLOCK = 1024


class Row(NamedTuple):
    number: int
    """As the user's editor shows it: the line or the sheet's row, from 1."""
    values: dict[str, Any]
    """By column. An empty cell is None, and a cell of a text file is always text."""
    problem: str | None = None
    """Why the row couldn't be split into columns. `values` then keeps what there was."""
    outcome_only: bool = False
    """An outcome for an id, in a file that otherwise holds interactions."""


class Block(NamedTuple):
    """Consecutive rows, by column. Places count from the block's first row."""

    numbers: Sequence[int]
    columns: dict[str, list[Any]]
    problems: Sequence[tuple[int, str]] = ()
    outcome_only: Sequence[int] = ()
    is_spreadsheet: bool = False
    """Whether a cell that holds text may stand for a number or a boolean."""
    separator: str | None = None
    """The character between the cells of a text file."""


def group_into_blocks(rows: Iterable[Row]) -> Iterator[Block]:
    remaining = iter(rows)
    while part := list(islice(remaining, ROWS_PER_BLOCK)):
        objects = [{} if row.problem else row.values for row in part]
        names = dict.fromkeys(chain.from_iterable(objects))
        yield Block(
            [row.number for row in part],
            {name: [each.get(name) for each in objects] for name in names},
            [(place, row.problem) for place, row in enumerate(part) if row.problem],
            [place for place, row in enumerate(part) if row.outcome_only],
        )


@dataclass(frozen=True)
class Reading:
    path: Path
    """A plain file: anything compressed or piped has been unpacked."""
    origin: str
    """The file's name in messages."""
    expected: Collection[str] = ()
    """Folded column names, by which a header is told from a title above it."""
    encoding: str | None = None
    on_event: OnEvent = ignore_event
    sheet: str | None = None
    options: Sequence[str] = ()
    """The names that the user gave, for a format that only numbers its options."""

    def problem(self, row: int, text: str) -> InputError:
        return InputError(f"{self.origin}, row {row}: {text}")


class Format(ABC):
    """A kind of file. Its name is its entry point in `decisiontool.formats`."""

    suffixes: ClassVar[tuple[str, ...]]
    dialect: ClassVar[bool] = False
    """Whether its files often carry another format's suffix, so that `recognises` comes first."""
    needs: ClassVar[tuple[str, ...]] = ()
    """The columns without which a row can't be written in this format."""

    def recognises(self, start: bytes) -> bool:
        """Whether a file that begins so is of this format, for files with no telling suffix."""
        return False

    @abstractmethod
    def read(self, reading: Reading) -> Iterator[Row]: ...

    def blocks(self, reading: Reading) -> Iterator[Block]:
        """The same rows as `read` gives. Worth overriding where columns come quicker than rows."""
        return group_into_blocks(self.read(reading))

    def write(
        self, columns: Sequence[str], rows: Iterable[Mapping[str, Any]], stream: BinaryIO
    ) -> None:
        """Values are JSON values. A row may lack some of the columns."""
        raise InputError(f"{self.suffixes[0]} files can be read but not written. Use csv or jsonl.")
