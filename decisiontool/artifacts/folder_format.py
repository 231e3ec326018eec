"""The JSON metadata and Markdown tables that evidence folders and exported heads share."""

import json
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from decisiontool.errors import InputError, shorten_error
from decisiontool.escaping import escape_markdown


def write_json(path: Path, value: object) -> None:
    path.write_text(json.dumps(value, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")


@contextmanager
def open_metadata(path: Path, max_format: int, description: str) -> Iterator[dict[str, Any]]:
    """Yield a folder's metadata file, unless a newer release wrote it.

    A missing or malformed value, here or in the caller's block, becomes an `InputError` which says
    that the folder isn't `description`.
    """
    try:
        metadata = json.loads(path.read_bytes())
        if (version := metadata["format"]) > max_format:
            raise InputError(f"{path.parent} has format {version}. Upgrade decisiontool.")
        yield metadata
    except (OSError, ValueError, KeyError, TypeError, RecursionError) as error:
        raise InputError(f"{path.parent} isn't {description}: {shorten_error(error)}.") from error


def format_table(header: Sequence[str], rows: Iterable[Iterable[object]]) -> list[str]:
    """Return the lines of a Markdown table. `report --verify` compares this layout exactly."""
    lines = [f"| {' | '.join(map(_format_cell, row))} |" for row in (header, *rows)]
    return [lines[0], "|" + "---|" * len(header), *lines[1:]]


def _format_cell(value: object) -> str:
    if isinstance(value, float):
        return f"{value:z.4f}"
    return "n/a" if value is None else escape_markdown(str(value))
