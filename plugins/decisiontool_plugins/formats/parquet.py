"""Reads and writes Parquet. The numbered class labels of Hub data sets are read as their names."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, BinaryIO

from decisiontool.data import spreadsheet
from decisiontool.data.formats import Format, Reading, Row
from decisiontool.errors import InputError, shorten_error


class Parquet(Format):
    suffixes = (".parquet", ".pq")

    def recognises(self, start: bytes) -> bool:
        return start.startswith(b"PAR1")

    def read(self, reading: Reading) -> Iterator[Row]:
        import pyarrow as pa
        import pyarrow.parquet as pq

        try:
            with pq.ParquetFile(reading.path) as file:
                classes = _read_class_names(file.schema_arrow.metadata or {})
                rows = (row for batch in file.iter_batches() for row in batch.to_pylist())
                for number, values in enumerate(rows, 1):
                    for column in classes.keys() & values.keys():
                        values[column] = classes[column].get(values[column])
                    yield Row(number, values)
        except (pa.ArrowException, OSError) as error:
            raise InputError(
                f"{reading.origin} can't be read as Parquet: {shorten_error(error)}."
            ) from error

    def write(
        self, columns: Sequence[str], rows: Iterable[Mapping[str, Any]], stream: BinaryIO
    ) -> None:
        import pyarrow as pa
        import pyarrow.parquet as pq

        rows = list(rows)
        table = {
            name: [spreadsheet.flatten_cell(row.get(name)) for row in rows] for name in columns
        }
        pq.write_table(pa.table(table), stream, compression="zstd")


def _read_class_names(metadata: Mapping[bytes, bytes]) -> dict[str, dict[int, str]]:
    features = json.loads(metadata.get(b"huggingface", b"{}")).get("info", {}).get("features", {})
    return {
        column: dict(enumerate(feature["names"]))
        for column, feature in features.items()
        if isinstance(feature, dict) and feature.get("_type") == "ClassLabel"
    }
