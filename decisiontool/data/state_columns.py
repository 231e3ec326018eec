"""A table's states, with any media that its rows name."""

from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from decisiontool.data import cells, media_files
from decisiontool.data.table import InputTable
from decisiontool.schema.media import MEDIA_KEYS, has_file_names
from decisiontool.schema.records import Content, Structured

STATE_COLUMNS = (
    *("state", "text", "message", "body", "description", "content", "context", "input", "prompt"),
    *("query", "sentence", "utterance", "utt", "sms"),
)
MEDIA_COLUMNS = {"images": ("images", "image"), "audio": ("audio",), "videos": ("videos", "video")}


def parse_media_state(cell: Any, base: Path, unpacked: Path | None = None) -> Content:
    """Paths are relative to `base`. Raises ValueError."""
    if (
        type(cell) is str
        and cell[:1] == "{"
        and any(f'"{medium}"' in cell for medium in MEDIA_KEYS)
    ):
        with suppress(ValueError):  # A spreadsheet's cell holds an object as text.
            cell = cells.parse_nested(cell)
    return cells.parse_state(
        media_files.resolve_state_paths(cell, base, unpacked) if type(cell) is dict else cell
    )


def parse_states(
    table: InputTable,
    structured: Sequence[Structured | None],
    finish: Callable[[Content], Any] = lambda state: state,
    skip: Collection[int] = (),
    unpacked: Path | None = None,
) -> list[Any]:
    """A row that has `structured` fields may lack a state, which is then an empty string."""
    bare = set()
    if any(own is not None for own in structured):
        rows = enumerate(zip(structured, *map(table.cells, ("state", *MEDIA_KEYS)), strict=True))
        bare = {i for i, (own, *row) in rows if own is not None and all(map(cells.is_blank, row))}
    states = _parsed(table, finish, {*skip, *bare}, unpacked)
    for position in bare:
        states[position] = finish("")
    return states


def _parsed(
    table: InputTable,
    finish: Callable[[Content], Any],
    skip: Collection[int],
    unpacked: Path | None,
) -> list[Any]:
    base, own = Path(table.origin).parent, [m for m in MEDIA_KEYS if m in table.mapping]
    if "state" in table.mapping:  # Beside a text, a column called video may hold only yes or no.
        own = [m for m in own if any(has_file_names(cells.parse_nested(c)) for c in table.cells(m))]
    if not own:
        column = None if "state" in table.mapping else table.cells("state")
        return table.parse_field(
            "state", lambda c: finish(parse_media_state(c, base, unpacked)), skip, column
        )

    def joined(row: tuple[Any, ...]) -> Any:
        text, *listed = row
        given = zip(own, listed, strict=True)
        files = {m: parse_file_list(cell, base) for m, cell in given if not cells.is_missing(cell)}
        words = text if isinstance(text, dict) else {"text": text} if text else {}
        try:
            return finish(parse_media_state(words | files if files else text, base, unpacked))
        except ValueError as error:
            if files and "link" in str(error):
                raise ValueError(f"{error}. --map {own[0]}= ignores the column") from None
            raise

    rows = list(zip(*map(table.cells, ("state", *own)), strict=True))
    return table.parse_field("state", joined, skip, rows)


def parse_file_list(cell: Any, base: Path) -> Any:
    """Of a cell that is known to hold files, whatever they are called."""
    cell = cells.parse_nested(cell)
    names = [name.strip() for name in cell.split("|")] if isinstance(cell, str) else cell
    if not isinstance(names, list):
        return names
    plain = (isinstance(name, str) and not has_file_names(name) for name in names)
    return [str((base / n).absolute()) if p else n for n, p in zip(names, plain, strict=True)]
