"""Groups a log's rows into units: sets of rows that are not independent of each other.

A unit is a record, a group, or the copies of a text. It stays on one side of every split, and
counts once as evidence.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from decisiontool.data.datasets.near_duplicates import find_components, fingerprint
from decisiontool_runtime.arrays import Ints, number_keys
from decisiontool_runtime.schema.records import encode_json
from decisiontool_runtime.schema.stored_states import unpack_state
from decisiontool_store.interactions import Interaction

_STOCK_PHRASE_COPIES = 10


class RowUnits(NamedTuple):
    numbers: list[int]
    """For each row, the index of its unit's first row."""
    copies_split: bool
    """Whether some copies of a text are in different units, because the log has few units."""


def get_split_unit(row: Interaction) -> tuple[str, str]:
    """Return the row's group, or else its record."""
    return ("id", row.id) if row.group_id is None else ("group", row.group_id)


def number_units(rows: Sequence[Interaction], min_units: int = 10) -> RowUnits:
    """Number the rows' units.

    A text such as "thanks" can link most groups into one unit. The commonest texts are then
    ignored as links, and if that isn't enough, all texts are. Groups are never split, because only
    the user knows why they must stay whole.
    """
    keys = {state: _make_copy_keys(state) for state in {row.state for row in rows}}
    copies = Counter(key for row in rows for key in keys[row.state])
    for max_copies in (len(rows), _STOCK_PHRASE_COPIES, 1):
        links = {state: [k for k in keys[state] if copies[k] <= max_copies] for state in keys}
        units = find_components([get_split_unit(row), *links[row.state]] for row in rows)
        sizes = Counter(units)
        if len(sizes) >= min_units and 2 * max(sizes.values()) <= len(rows):
            break
    return RowUnits(units, max(copies.values(), default=0) > max_copies)


def number_copies(ids: Iterable[str], states: Sequence[str]) -> Ints:
    """Number labelled rows from 0, so that a record and the copies of its text share a number."""
    keys = {state: _make_copy_keys(state) for state in set(states)}
    links = ([("id", record), *keys[state]] for record, state in zip(ids, states, strict=True))
    return number_keys(find_components(links))


def _make_copy_keys(stored: str) -> list[tuple[str, str]]:
    """Return the key that copies of this state share, in a list.

    A state with no text has no key, because unrelated cases often have the same fields.
    """
    state, fields = unpack_state(stored)
    return [("text", fingerprint(state) + encode_json(fields))] if state else []
