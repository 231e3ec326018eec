"""Opens a user's file in whichever format it has, and writes files atomically."""

import gzip
import os
import re
import shutil
import sys
import tempfile
import zlib
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any, BinaryIO, cast

from decisiontool import registry
from decisiontool.data.formats import Format, Reading, Row
from decisiontool.errors import InputError, join_names, shorten_error
from decisiontool.events import OnEvent, ignore_event
from decisiontool_runtime import limits

STDIO_PATH = "-"
_SNIFFED_BYTES = 1 << 16
_GZIP_MAGIC = b"\x1f\x8b"


def describe_path(path: str | Path) -> str:
    return "standard input" if str(path) == STDIO_PATH else str(path)


def split_sheet_name(path: str | Path) -> tuple[str | Path, str | None]:
    """Split a name such as `book.xlsx#April` into the workbook's path and the sheet's name."""
    match = re.fullmatch(r"(.+\.(?:xls[xm]?|ods))#(.+)", str(path), re.IGNORECASE)
    return (match[1], match[2]) if match else (path, None)


def strip_suffixes(path: Path) -> str:
    return path.name if path.is_dir() else Path(path.name.removesuffix(".gz")).stem


def _load_formats() -> list[Format]:
    return [plugin() for plugin in registry.load_all("format").values()]


def find_format(path: str | Path) -> Format | None:
    suffix = Path(str(path).lower().removesuffix(".gz")).suffix
    return next((candidate for candidate in _load_formats() if suffix in candidate.suffixes), None)


@contextmanager
def open_input(
    path: str | Path,
    expected: Collection[str] = (),
    *,
    format: str | None = None,
    encoding: str | None = None,
    on_event: OnEvent = ignore_event,
    options: Sequence[str] = (),
) -> Iterator[tuple[Format, Reading]]:
    """Yield the format of a file, or of standard input for `-`, and a Reading that can be reused.

    The format is the first of these that exists: the named one, a dialect that recognises the
    content, the one that the suffix implies, any that recognises the content, and CSV.
    """
    origin, (path, sheet) = describe_path(path), split_sheet_name(path)
    named = None if format is None else registry.load("format", format)()
    with _open_as_plain_file(path, origin) as plain:
        with plain.open("rb") as file:
            start = file.read(_SNIFFED_BYTES)
        likely = [candidate for candidate in _load_formats() if candidate.recognises(start)]
        reader = (
            named
            or next((candidate for candidate in likely if candidate.dialect), None)
            or find_format(path)
            or next(iter(likely), None)
            or registry.load("format", "csv")()
        )
        yield reader, Reading(plain, origin, expected, encoding, on_event, sheet, options)


def read_rows(
    path: str | Path,
    expected: Collection[str] = (),
    *,
    encoding: str | None = None,
    on_event: OnEvent = ignore_event,
) -> Iterator[Row]:
    """Yield the rows of a file. Raise InputError at the first row that can't be read."""
    with open_input(path, expected, encoding=encoding, on_event=on_event) as (reader, reading):
        for row in reader.read(reading):
            if row.problem is not None:
                raise reading.problem(row.number, f"{row.problem}.")
            yield row


@contextmanager
def _open_as_plain_file(path: str | Path, origin: str) -> Iterator[Path]:
    """Yield the path of a plain file.

    Readers make several passes, so a pipe or a gzip file is first copied to a temporary file.
    """
    with ExitStack() as stack:
        try:
            plain = Path(path)
            if str(path) == STDIO_PATH:
                if sys.stdin.isatty():
                    raise InputError("`-` reads standard input, but nothing is piped into it.")
                plain = _spool(sys.stdin.buffer, origin, stack)
            elif not plain.is_file():
                plain = _spool(stack.enter_context(plain.open("rb")), origin, stack)
            with plain.open("rb") as file:
                compressed = file.read(2) == _GZIP_MAGIC
            if compressed:
                plain = _spool(stack.enter_context(gzip.open(plain)), origin, stack)
        except (EOFError, gzip.BadGzipFile, zlib.error) as error:
            raise InputError(f"{origin} is a damaged gzip file: {shorten_error(error)}.") from error
        except (FileNotFoundError, IsADirectoryError, NotADirectoryError, PermissionError) as error:
            raise InputError(f"Can't read {origin}: {error.strerror}.") from error
        yield plain


def _spool(source: IO[bytes] | gzip.GzipFile, origin: str, stack: ExitStack) -> Path:
    copy = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="decisiontool-"))) / "input"
    with copy.open("wb") as file:
        while block := source.read(1 << 20):
            file.write(block)
            if file.tell() > limits.UNPACKED_BYTES:
                raise InputError(
                    f"{origin} holds more than {limits.UNPACKED_BYTES >> 30} GiB. Split it up."
                )
    return copy


def find_writer(path: str | Path, name: str | None) -> Format:
    """Return the named format, or else the one that the suffix implies. `-` gets JSON Lines."""
    check_target(path)
    if name is not None or str(path) == STDIO_PATH:
        return cast(Format, registry.load("format", name or "jsonl")())
    if (writer := find_format(path)) is None:
        known = join_names(registry.list_names("format"))
        raise InputError(f"The suffix of {path} implies no format. Use one of: {known}.")
    return writer


def check_target(path: str | Path) -> None:
    """Raise InputError unless `path` is a file that a command may write."""
    if Path(path).is_dir() or not Path(path).parent.is_dir():
        raise InputError(f"Can't write {path}: name a file in a folder that exists.")
    target = Path(path).resolve()
    if target.name.startswith(("store.", "inbox.")) and target.with_name("store.lock").exists():
        raise InputError(f"{path} is part of a workspace. Name another file.")


def write_rows(
    path: str | Path, writer: Format, columns: Sequence[str], rows: Iterable[Mapping[str, Any]]
) -> None:
    with write_atomically(path) as stream:
        writer.write(columns, rows, stream)


@contextmanager
def write_atomically(path: str | Path) -> Iterator[BinaryIO]:
    """Yield a stream whose bytes replace the file once all are written. `-` is standard output."""
    if str(path) == STDIO_PATH:
        yield sys.stdout.buffer
        sys.stdout.buffer.flush()
        return
    check_target(path)
    target = Path(path)
    if target.exists() and not target.is_file():  # A device or a pipe can't be renamed over.
        with target.open("wb") as device:
            yield device
        return
    target = target.resolve()
    draft = target.with_name(f".{target.name}.{os.getpid()}.draft")
    try:
        with (gzip.open if target.suffix == ".gz" else open)(draft, "wb") as file:
            yield cast(BinaryIO, file)
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


@contextmanager
def create_folder_atomically(target: Path) -> Iterator[Path]:
    """Yield a folder that is renamed to `target` once it is complete. Nothing is overwritten."""
    if target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise InputError(f"{target} already exists. Name a new folder.")
    target = target.resolve()
    draft = target.with_name(f".{target.name}.{os.getpid()}.draft")
    try:
        draft.mkdir(parents=True)
        yield draft
        if target.exists():
            target.rmdir()
        draft.rename(target)
    finally:
        shutil.rmtree(draft, ignore_errors=True)
