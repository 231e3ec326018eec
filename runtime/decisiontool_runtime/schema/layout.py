"""Maps between records and the flat list of their fields."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from decisiontool_runtime.arrays import Ints
from decisiontool_runtime.schema.records import Record


def select_fields(records: Sequence[Record], wanted: Sequence[bool]) -> dict[int, Record]:
    """Cut the records down to the wanted fields. Return those that have any left, by index."""
    flags = iter(wanted)
    cut = (tuple(field for field in record.fields if next(flags)) for record in records)
    return {i: replace(records[i], fields=fields) for i, fields in enumerate(cut) if fields}


class Layout:
    """Maps between records and the flat list of all their fields.

    Record i has `counts[i]` fields, and its first field has the index `starts[i]`.
    """

    def __init__(self, records: Sequence[Record]) -> None:
        self.counts: Ints = np.array([len(record.fields) for record in records], dtype=np.int64)
        self.starts: Ints = self.counts.cumsum() - self.counts

    @property
    def records(self) -> Ints:
        """The index of the record that each field belongs to."""
        return np.repeat(np.arange(len(self.counts)), self.counts)

    def fields(self, records: Ints) -> Ints:
        """Return the indices of all the fields of these records, in the order given."""
        counts = self.counts[records]
        shifts = self.starts[records] - (counts.cumsum() - counts)
        positions: Ints = np.repeat(shifts, counts) + np.arange(counts.sum())
        return positions
