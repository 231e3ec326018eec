"""Matching a file's column and option names to ours, whatever their case and spacing."""

import math
import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Any

from decisiontool.errors import InputError, listed, unknown


@lru_cache(maxsize=65536)
def fold(name: str) -> str:
    """`Created  At`, `created-at` and `created_at` are one name."""
    plain = unicodedata.normalize("NFKC", name).casefold().replace("\u200b", "")
    return re.sub(r"[\s_]+|(?<=\w)-(?=\w)", "_", plain.strip())


def cell_text(value: Any) -> str | None:
    """A name or id as text, or None if it is blank. A spreadsheet's 3.0 is 3."""
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float) and math.isnan(value):  # How pandas writes a blank.
        return None
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return None if value is None else str(value).strip() or None


class Columns:
    """Which of a file's columns fills each field."""

    def __init__(self, usual: Mapping[str, Sequence[str]], mapped: Mapping[str, str]) -> None:
        """`usual` lists each field's folded names, best first. `mapped` is the user's `--map`."""
        self._names = {field: list(names) for field, names in usual.items()}
        self._mapped: dict[str, str] = {}
        for given, column in mapped.items():
            field = next((f for f, names in usual.items() if fold(given) in (f, *names)), None)
            if field is None:
                raise unknown("field in --map", given, usual)
            self._names[field], self._mapped[field] = [fold(column)], column

    @property
    def expected(self) -> set[str]:
        return {name for names in self._names.values() for name in names}

    def match(
        self, header: Collection[str], required: Collection[str], origin: str
    ) -> dict[str, str]:
        """The column for each field that has one."""
        present = {fold(column): column for column in header}
        claimed = {fold(column) for column in self._mapped.values()}
        found = {}
        for field, names in self._names.items():
            free = [
                n for n in names if n in present and (field in self._mapped or n not in claimed)
            ]
            if free:
                found[field] = present[free[0]]
            elif field in self._mapped:
                raise InputError(f"{origin}: {unknown('column', self._mapped[field], header)}")
            elif field in required:
                raise InputError(
                    f"{origin} has no column for the {field}. Its columns are: "
                    f"{listed(map(repr, header))}. Name one with --map {field}=COLUMN."
                )
        return found


def spellings(names: Iterable[str], preferred: Iterable[str] = ()) -> dict[str, str]:
    """One spelling for each folded name: a preferred one, or else the commonest."""
    chosen = {fold(name): name for name in preferred}
    for name, _ in Counter(names).most_common():
        chosen.setdefault(fold(name), name)
    return chosen
