"""Matching a file's column and option names to ours, whatever their case and spacing."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence

from decisiontool.errors import InputError, build_unknown_error, join_names
from decisiontool.schema.media import MEDIA_KEYS
from decisiontool_store.names import normalise_name

JOINABLE_FIELDS = ("state", "meta")
_ANSWERS = ("action", "outcome", "cost", "correction")
_SHARED_WITH_FIELDS = (*_ANSWERS, "id", "time", "group", "subject")
"""These are recognised even in a structured field's column. A parcel's `weight` is only a field."""


class ColumnMatcher:
    """Which of a file's columns fill each field."""

    has_map_flag = True
    """Whether the command has --map."""

    def __init__(
        self,
        usual: Mapping[str, Sequence[str]],
        mapped: Mapping[str, str],
        log_fields: Mapping[str, str] | None = None,
        named_fields: Mapping[str, str] | None = None,
    ) -> None:
        """`usual` lists each field's folded names, best first. `mapped` is the user's `--map`.

        A mapped value may join columns with `+`, or be empty to leave the field unfilled.
        The last two give the types of structured fields by name: those that the log has, which a
        file may lack, and those of `--fields`, which it must have.
        """
        self._usual, self._named_fields = usual, named_fields or {}
        self._field_types = {**(log_fields or {}), **self._named_fields}
        self.mapped: dict[str, str] = {}
        for given, column in mapped.items():
            field = normalise_name(given) if normalise_name(given) in usual else None
            field = field or next(
                (f for f, names in usual.items() if normalise_name(given) in names), None
            )
            if field is None:
                raise build_unknown_error(
                    "field in --map", given, usual, "The form is --map FIELD=COLUMN."
                )
            self.mapped[field] = column

    @property
    def expected_names(self) -> set[str]:
        own = [name for column in self.mapped.values() for name in (column, *_joined(column))]
        own += self._field_types
        return {name for names in self._usual.values() for name in names} | set(
            map(normalise_name, own)
        )

    def match(
        self, header: Collection[str], required: Collection[str], origin: str
    ) -> dict[str, list[str]]:
        """The columns of each field that has any."""
        present = {normalise_name(column): column for column in header}
        found: dict[str, list[str]] = {}
        for field, column in self.mapped.items():
            names = [column] if column and normalise_name(column) in present else _joined(column)
            if missing := [name for name in names if normalise_name(name) not in present]:
                raise InputError(f"{origin}: {build_unknown_error('column', missing[0], header)}")
            if len(names) > 1 and field not in JOINABLE_FIELDS:
                raise InputError(f"--map {field}={column}: the {field} comes from one column.")
            found[field] = [present[normalise_name(name)] for name in names]
        if missing := [name for name in self._named_fields if normalise_name(name) not in present]:
            raise InputError(
                f"{origin}: {build_unknown_error('column in --fields', missing[0], header)}"
            )
        structured = present.keys() & set(map(normalise_name, self._field_types))
        for field, usual in self._usual.items():
            claimed = {normalise_name(column) for columns in found.values() for column in columns}
            claimed |= set() if field in _SHARED_WITH_FIELDS else structured
            free = [present[name] for name in usual if name in present and name not in claimed]
            found.setdefault(field, free[:1])
        for field in (field for field in self._usual if field in required and not found[field]):
            if field != "state" or not (structured or any(map(found.get, (*MEDIA_KEYS, "fields")))):
                advice = f"Name one with --map {field}=COLUMN."
                if not self.has_map_flag:
                    advice = f"Call one {self._usual[field][0]}."
                raise InputError(
                    f"{origin} has no column for the {field}. Its columns are: "
                    f"{join_names(map(repr, header))}. {advice}"
                )
        return {field: found[field] for field in self._usual if found[field]}

    def match_field_types(
        self, header: Collection[str], mapping: Mapping[str, Sequence[str]], origin: str
    ) -> dict[str, str]:
        """The type of each structured field that has a column. No answer may be an input."""
        roles = (*_ANSWERS, "label")
        answers = {
            normalise_name(column): role for role in roles for column in mapping.get(role, ())
        }
        for name in self._named_fields:
            if role := answers.get(normalise_name(name)):
                raise InputError(
                    f"--fields names {name!r}, which is the {role} column of {origin}. A head "
                    f"can't know that when it decides. Leave it out, or name the real {role} "
                    f"column with --map {role}=COLUMN."
                )
        usable = set(map(normalise_name, header)) - answers.keys()
        return {
            name: kind for name, kind in self._field_types.items() if normalise_name(name) in usable
        }


def _joined(column: str) -> list[str]:
    return [name.strip() for name in re.split(r"[+,]", column) if name.strip()]


def choose_spellings(
    names: Iterable[str] | Counter[str], preferred: Iterable[str] = ()
) -> dict[str, str]:
    """One spelling for each folded name: a preferred one, or else the commonest.

    Of two preferred ones, the later wins.
    """
    chosen = {normalise_name(name): name for name in preferred}
    for name, _ in sorted(
        Counter(names).items(), key=lambda x: (-x[1], not x[0].isascii(), len(x[0]))
    ):
        chosen.setdefault(normalise_name(name), name)
    return chosen
