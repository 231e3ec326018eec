"""Finds the distinct fields of many records, so that the work on each field is done once."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from decisiontool_runtime.schema.records import Field, Record


def deduplicate_fields(records: Sequence[Record]) -> tuple[list[Field], NDArray[np.int64]]:
    """Return the distinct fields, and the index among them of every field of every record.

    Rows of a log share Field objects, so comparing by identity saves hashing every option.
    """
    fields = [field for record in records for field in record.fields]
    distinct = {id(field): field for field in fields}
    indices = {key: index for index, key in enumerate(distinct)}
    return list(distinct.values()), np.array([indices[id(field)] for field in fields])
