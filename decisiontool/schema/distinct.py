"""Finding the distinct fields of many records, so that work on a field is done once."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from decisiontool.schema.records import Field, Record


def deduplicate_fields(records: Sequence[Record]) -> tuple[list[Field], NDArray[np.int64]]:
    """The fields without repeats, and each field's place among them.

    Rows of a log share Field objects, so comparing by identity saves hashing every option.
    """
    every = [field for record in records for field in record.fields]
    distinct = {id(field): field for field in every}
    places = {key: place for place, key in enumerate(distinct)}
    return list(distinct.values()), np.array([places[id(field)] for field in every])
