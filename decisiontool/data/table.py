"""A file's rows as columns by field, with a list of whatever is wrong in them.

Columns, because some things can be decided only by all of a column: what 01/02 means, or a cost
of 0, or which spelling of an option is the usual one.
"""

from collections.abc import Callable, Collection, Iterable
from typing import Any

from decisiontool.data import spreadsheet
from decisiontool.data.columns import Columns, fold
from decisiontool.data.formats import Row
from decisiontool.errors import InputError

_PROBLEMS_SHOWN = 10
_MOST_REMEMBERED = 50_000


class Table:
    def __init__(
        self, rows: Iterable[Row], columns: Columns, required: Collection[str], origin: str
    ) -> None:
        """Only the columns that could fill a field are kept; the rest may be personal data."""
        self.origin = origin
        self.numbers: list[int] = []
        self.problems: dict[int, list[str]] = {}
        """By position, from 0."""
        self.outcome_only: set[int] = set()
        self._broken: set[int] = set()
        self._cells: dict[str, list[Any]] = {}
        self.header = self._load(rows, columns.expected)
        if not self.numbers:
            raise InputError(f"{origin} has no rows.")
        if not self.header:
            self.refuse_problems("None could be read.")
        self.mapping = columns.match(self.header, required, origin)

    def __len__(self) -> int:
        return len(self.numbers)

    def _load(self, rows: Iterable[Row], expected: Collection[str]) -> list[str]:
        targets: dict[str, list[Any] | None] = {}
        for position, row in enumerate(rows):
            self.numbers.append(row.number)
            if row.problem is not None:
                self.problems[position] = [f"row {row.number}: {row.problem}."]
                self._broken.add(position)
                continue
            if row.outcome_only:
                self.outcome_only.add(position)
            for name, value in row.values.items():
                if name not in targets:
                    key = fold(name)
                    targets[name] = self._cells.setdefault(key, []) if key in expected else None
                if (column := targets[name]) is None or value is None:
                    continue
                if len(column) != position:
                    if len(column) > position:
                        continue  # Two spellings of one key in an object: the first stands.
                    column.extend([None] * (position - len(column)))
                elif position and type(value) in (str, list) and value == column[-1]:
                    value = column[-1]  # A million rows mustn't hold a million option lists.
                elif position and type(value) is dict and _same_object(value, column[-1]):
                    value = column[-1]
                column.append(value)
        for column in self._cells.values():
            column.extend([None] * (len(self.numbers) - len(column)))
        return list(targets)

    def cells(self, field: str) -> list[Any]:
        """A field's cells. Joined columns give paragraphs of a state, or the keys of `meta`."""
        names = self.mapping.get(field, [])
        columns = [self._cells[fold(name)] for name in names]
        if len(columns) < 2 and (field != "meta" or list(map(fold, names)) in ([], ["meta"])):
            return columns[0] if columns else [None] * len(self)
        if field == "meta":
            pairs = (zip(names, row, strict=True) for row in zip(*columns, strict=True))
            return [{name: v for name, v in row if v is not None} or None for row in pairs]
        return [
            "\n\n".join(str(spreadsheet.flat(v)).strip() for v in row if v is not None)
            for row in zip(*columns, strict=True)
        ]

    def release(self) -> None:
        """Free the raw cells, once all are parsed."""
        self._cells.clear()

    def where(self, field: str) -> str:
        return f"{self.origin}, column {'+'.join(self.mapping.get(field, [field]))!r}"

    def parsed(
        self, field: str, parse: Callable[[Any], Any], skip: Collection[int] = ()
    ) -> list[Any]:
        """`parse` of each cell, or None where it fails. A repeated value is parsed once."""
        if field not in self.mapping:
            return [parse(None)] * len(self)
        known: dict[object, Any] = {}
        results: list[Any] = []
        for position, value in enumerate(self.cells(field)):
            key = value if type(value) is str else id(value)
            if key in known:
                results.append(known[key])
                continue
            try:
                results.append(parse(value))
            except ValueError as error:
                results.append(None)
                if position not in skip:
                    self.reject(position, field, str(error))
            else:
                if len(known) < _MOST_REMEMBERED:
                    known[key] = results[-1]
        return results

    def reject(self, position: int, field: str | None, reason: str) -> None:
        if position in self._broken:
            return
        names = self.mapping.get(field or "")
        column = f", column {'+'.join(names)!r}" if names else ""
        problem = f"row {self.numbers[position]}{column}: {reason}."
        self.problems.setdefault(position, []).append(problem)

    def problem_lines(self) -> list[str]:
        lines = [line for position in sorted(self.problems) for line in self.problems[position]]
        if len(lines) > _PROBLEMS_SHOWN:
            lines[_PROBLEMS_SHOWN:] = [f"... and {len(lines) - _PROBLEMS_SHOWN:,} more."]
        return [line if len(line) < 400 else f"{line[:200]} ... {line[-150:]}" for line in lines]

    def refuse_problems(self, advice: str) -> None:
        if self.problems:
            raise InputError(
                f"{self.origin} has problems in {len(self.problems):,} of its {len(self):,} rows. "
                + advice,
                self.problem_lines(),
            )


def _same_object(first: dict[str, Any], second: Any) -> bool:
    """Equal dicts may still differ in order, and the order of a question's options matters."""
    return first == second and repr(first) == repr(second)
