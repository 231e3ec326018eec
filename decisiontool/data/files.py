"""Opening a user's file in whichever format it has, and writing one without losing the old."""

import gzip
import os
import sys
import tempfile
import zlib
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any, BinaryIO, cast

from decisiontool import registry
from decisiontool.data.formats import Format, Reading, Row
from decisiontool.errors import InputError, first_line, listed
from decisiontool.events import OnEvent, ignore

STREAM = "-"
MAX_UNPACKED_BYTES = 4 << 30
_GZIP = b"\x1f\x8b"


def origin_of(path: str | Path) -> str:
    return "standard input" if str(path) == STREAM else str(path)


def _formats() -> list[Format]:
    return [plugin() for plugin in registry.working("format").values()]


def format_by_suffix(path: str | Path) -> Format | None:
    suffix = Path(str(path).lower().removesuffix(".gz")).suffix
    return next((each for each in _formats() if suffix in each.suffixes), None)


def read_rows(
    path: str | Path,
    expected: Collection[str] = (),
    *,
    encoding: str | None = None,
    on_event: OnEvent = ignore,
) -> Iterator[Row]:
    """The rows of a file, or of standard input for `-`. Gzip is unpacked whatever the name."""
    origin = origin_of(path)
    with _plain_file(path, origin) as plain:
        with plain.open("rb") as file:
            start = file.read(4096)
        reader = (
            format_by_suffix(path)
            or next((each for each in _formats() if each.recognises(start)), None)
            or registry.load("format", "csv")()
        )
        yield from reader.read(Reading(plain, origin, expected, encoding, on_event))


@contextmanager
def _plain_file(path: str | Path, origin: str) -> Iterator[Path]:
    """Readers make more than one pass, so a pipe or an archive is copied out first."""
    with ExitStack() as stack:
        try:
            plain = Path(path)
            if str(path) == STREAM:
                plain = _spool(sys.stdin.buffer, origin, stack)
            elif not plain.is_file():
                plain = _spool(stack.enter_context(plain.open("rb")), origin, stack)
            with plain.open("rb") as file:
                packed = file.read(2) == _GZIP
            if packed:
                plain = _spool(stack.enter_context(gzip.open(plain)), origin, stack)
        except (EOFError, gzip.BadGzipFile, zlib.error) as error:
            raise InputError(f"{origin} is a damaged gzip file: {first_line(error)}.") from error
        except (FileNotFoundError, IsADirectoryError, NotADirectoryError, PermissionError) as error:
            raise InputError(f"Can't read {origin}: {error.strerror}.") from error
        yield plain


def _spool(source: IO[bytes] | gzip.GzipFile, origin: str, stack: ExitStack) -> Path:
    copy = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="decisiontool-"))) / "input"
    with copy.open("wb") as file:
        while block := source.read(1 << 20):
            file.write(block)
            if file.tell() > MAX_UNPACKED_BYTES:
                raise InputError(
                    f"{origin} holds more than {MAX_UNPACKED_BYTES >> 30} GiB. Split it into parts."
                )
    return copy


def writer_for(path: str | Path, name: str | None) -> Format:
    """The named format, or else the one that the suffix implies. A stream gets JSON Lines."""
    _check_target(path)
    if name is not None or str(path) == STREAM:
        return cast(Format, registry.load("format", name or "jsonl")())
    if (writer := format_by_suffix(path)) is None:
        known = listed(registry.names("format"))
        raise InputError(f"The name {path} implies no format. End it with one of: {known}.")
    return writer


def _check_target(path: str | Path) -> None:
    if Path(path).is_dir() or not Path(path).parent.is_dir():
        raise InputError(f"Can't write {path}: name a file in a folder that exists.")


def write_rows(
    path: str | Path, writer: Format, columns: Sequence[str], rows: Iterable[Mapping[str, Any]]
) -> None:
    with replacing(path) as stream:
        writer.write(columns, rows, stream)


@contextmanager
def replacing(path: str | Path) -> Iterator[BinaryIO]:
    """A stream whose bytes replace the file only once all are written. `-` is standard output."""
    if str(path) == STREAM:
        yield sys.stdout.buffer
        sys.stdout.buffer.flush()
        return
    _check_target(path)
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
