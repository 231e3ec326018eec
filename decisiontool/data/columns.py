"""Matches a file's column and option names to ours, ignoring case and spacing."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence

from decisiontool.errors import InputError, build_unknown_error, join_names
from decisiontool_runtime.names import normalise_name
from decisiontool_runtime.schema.media import MEDIA_KEYS

JOINABLE_FIELDS = ("state", "meta")
_ANSWER_FIELDS = ("action", "outcome", "cost", "correction")
_SHARED_WITH_FIELDS = (*_ANSWER_FIELDS, "id", "time", "group", "subject")
"""A structured field's column can fill these too.

Others can't: a parcel's `weight` is no row weight.
"""


class ColumnMatcher:
    """Decides which of a file's columns fill each field."""

    has_map_flag = True
    """Whether the command has a --map flag that error messages can suggest."""

    def __init__(
        self,
        usual: Mapping[str, Sequence[str]],
        mapped: Mapping[str, str],
        log_fields: Mapping[str, str] | None = None,
        named_fields: Mapping[str, str] | None = None,
    ) -> None:
        """Raise InputError if `mapped` names an unknown field.

        Args:
            usual: The normalised column names that are recognised for each field, best first.
            mapped: The user's `--map`. A value may join columns with `+`, or be empty to leave the
                field unfilled.
            log_fields: The types of the log's structured fields by name. A file may lack these.
            named_fields: The types of the fields in `--fields` by name. A file must have these.
        """
        self._usual_names, self._named_fields = usual, named_fields or {}
        self._field_types = {**(log_fields or {}), **self._named_fields}
        self.mapped: dict[str, str] = {}
        for name, column in mapped.items():
            key = normalise_name(name)
            field = key if key in usual else next((f for f in usual if key in usual[f]), None)
            if field is None:
                advice = "The form is --map FIELD=COLUMN."
                raise build_unknown_error("field in --map", name, usual, advice)
            self.mapped[field] = column

    @property
    def expected_names(self) -> set[str]:
        """The normalised names of all the columns that could fill a field."""
        named = [n for column in self.mapped.values() for n in (column, *_split_joined(column))]
        usual = {name for names in self._usual_names.values() for name in names}
        return usual | set(map(normalise_name, [*named, *self._field_types]))

    def match(
        self, header: Collection[str], required: Collection[str], origin: str
    ) -> dict[str, list[str]]:
        """Return the columns of each field that has any.

        Raise InputError if a needed one is absent.
        """
        present = {normalise_name(column): column for column in header}
        mapping: dict[str, list[str]] = {}
        for field, column in self.mapped.items():
            is_one_column = column and normalise_name(column) in present
            names = [column] if is_one_column else _split_joined(column)
            if missing := [name for name in names if normalise_name(name) not in present]:
                raise InputError(f"{origin}: {build_unknown_error('column', missing[0], header)}")
            if len(names) > 1 and field not in JOINABLE_FIELDS:
                raise InputError(f"--map {field}={column}: the {field} takes only one column.")
            mapping[field] = [present[normalise_name(name)] for name in names]
        if missing := [name for name in self._named_fields if normalise_name(name) not in present]:
            error = build_unknown_error("column in --fields", missing[0], header)
            raise InputError(f"{origin}: {error}")
        structured = present.keys() & set(map(normalise_name, self._field_types))
        for field, usual in self._usual_names.items():
            claimed = {normalise_name(column) for columns in mapping.values() for column in columns}
            claimed |= set() if field in _SHARED_WITH_FIELDS else structured
            free = [present[name] for name in usual if name in present and name not in claimed]
            mapping.setdefault(field, free[:1])
        for field in (
            field for field in self._usual_names if field in required and not mapping[field]
        ):
            if field != "state" or not (
                structured or any(map(mapping.get, (*MEDIA_KEYS, "fields")))
            ):
                advice = f"Name one with --map {field}=COLUMN."
                if not self.has_map_flag:
                    advice = f"Rename one to {self._usual_names[field][0]}."
                raise InputError(
                    f"{origin} has no column for the {field}. Its columns are: "
                    f"{join_names(map(repr, header))}. {advice}"
                )
        return {field: mapping[field] for field in self._usual_names if mapping[field]}

    def match_field_types(
        self, header: Collection[str], mapping: Mapping[str, Sequence[str]], origin: str
    ) -> dict[str, str]:
        """Return the type of each structured field that has a column.

        A column that holds the answer is never used as a field.
        """
        roles = (*_ANSWER_FIELDS, "label")
        answers = {normalise_name(c): role for role in roles for c in mapping.get(role, ())}
        for name in self._named_fields:
            if role := answers.get(normalise_name(name)):
                raise InputError(
                    f"--fields names {name!r}, which is the {role} column of {origin}. A head "
                    f"won't have that value when it decides. Remove it, or name the real {role} "
                    f"column with --map {role}=COLUMN."
                )
        usable = set(map(normalise_name, header)) - answers.keys()
        return {n: kind for n, kind in self._field_types.items() if normalise_name(n) in usable}


def _split_joined(column: str) -> list[str]:
    return [name.strip() for name in re.split(r"[+,]", column) if name.strip()]


def choose_spellings(
    names: Iterable[str] | Counter[str], preferred: Iterable[str] = ()
) -> dict[str, str]:
    """Return one spelling for each normalised name: a preferred one, or else the commonest.

    If two preferred spellings match, the later one wins.
    """
    spellings = {normalise_name(name): name for name in preferred}
    counts = Counter(names)
    for name in sorted(counts, key=lambda name: (-counts[name], not name.isascii(), len(name))):
        spellings.setdefault(normalise_name(name), name)
    return spellings
