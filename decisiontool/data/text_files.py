"""Detects the encoding of a text file, and reads its lines."""

import codecs
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from decisiontool.data.formats import Reading
from decisiontool.errors import InputError
from decisiontool.events import Note
from decisiontool_runtime import limits

# UTF-32 comes first, because its little-endian byte-order mark begins with that of UTF-16.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8"),
)


def read_lines(reading: Reading, encoding: str) -> Iterator[str]:
    """Yield each line without a byte-order mark, and with its line ending changed to `\\n`."""
    number = 0
    try:
        with reading.path.open(encoding=encoding) as file:
            while line := file.readline(limits.LINE_BYTES + 1):
                number += 1
                if len(line) > limits.LINE_BYTES:
                    limit = f"{limits.LINE_BYTES:,} characters"
                    raise reading.problem(number, f"the line is longer than {limit}.")
                # Concatenated files have a mark at each join, and DOS programs end a file with
                # Ctrl-Z.
                yield "" if line == "\x1a" else line.removeprefix("\ufeff")
    except UnicodeError as error:
        raise InputError(
            f"{reading.origin} isn't valid {encoding} text. Name its encoding with --encoding."
        ) from error


def detect_encoding(reading: Reading) -> str:
    if reading.encoding is not None:
        try:
            "".encode(reading.encoding)
        except LookupError as error:
            raise InputError(f"Unknown encoding {reading.encoding!r}. Try cp1252.") from error
        return reading.encoding
    with reading.path.open("rb") as file:
        start = file.read(4096)
    for mark, name in _MARKS:
        if start.startswith(mark):
            return name
    even, odd = start[0::2].count(0), start[1::2].count(0)
    if max(even, odd) > len(start) / 8:
        return "utf-16-le" if odd > even else "utf-16-be"
    return _detect_code_page(reading) or "utf-8"


def _detect_code_page(reading: Reading) -> str | None:
    """Return None for UTF-8, or cp1252 if that gives plausible text. Otherwise raise InputError."""
    with reading.path.open(encoding="utf-8") as attempt, suppress(UnicodeDecodeError):
        while attempt.read(1 << 20):
            pass
        return None
    foreign: list[bytes] = []
    first, accented_utf8 = 0, False
    with reading.path.open("rb") as file:
        for number, line in enumerate(file, 1):
            if not line.isascii():
                try:
                    line.decode()
                    accented_utf8 = True
                except UnicodeDecodeError:
                    first = first or number
                    foreign.append(line[:2000])
                    if len(foreign) == 200:
                        break
    sample = b"".join(foreign)
    # Western text is mostly ASCII letters; Cyrillic, Greek or CJK bytes come in long runs.
    runs = sum(len(word) for word in _high_runs(sample) if len(word) > 2)
    # In Central European and other code pages, these signs stand for letters.
    signs_in_words = re.search(rb"[A-Za-z\xc0-\xff][\xa3\xa5\xaf\xb3\xb9\xbc\xbe\xbf][a-z]", sample)
    if not (accented_utf8 or signs_in_words) and runs <= sum(byte > 127 for byte in sample) / 4:
        reading.on_event(
            Note(f"{reading.origin} is read as Windows-1252. If that is wrong, use --encoding.")
        )
        return "cp1252"
    from charset_normalizer import from_bytes

    guess: Any = None if accented_utf8 else from_bytes(sample).best()
    example = f", perhaps {guess.encoding}" if guess else ""
    raise reading.problem(
        first, f"this isn't UTF-8. Save it as UTF-8, or name its encoding with --encoding{example}."
    )


def _high_runs(sample: bytes) -> list[bytes]:
    return re.findall(rb"[\x80-\xff]+", sample)
