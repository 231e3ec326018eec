"""Reads the SpamAssassin and Nazario mail corpora.

Only a message's subject and text are kept, so no filter's verdict, address or date reaches a state.
Attachments are never decoded, and links are never followed.
"""

import email
import mailbox
import re
import tarfile
from collections.abc import Iterator
from contextlib import closing, suppress
from email.errors import HeaderParseError
from email.header import decode_header
from email.message import Message
from html.parser import HTMLParser
from pathlib import Path
from typing import Any
from zlib import crc32

from decisiontool.data.datasets.conversion import EXCLUSION_KEY
from decisiontool.data.datasets.locations import SINGLE_SPLIT
from decisiontool.data.datasets.near_duplicates import fingerprint_campaign
from decisiontool.data.sources import Raw
from decisiontool_runtime import limits

_YEARS = {"2023": "train", "2024": "validation", "2025": "test"}

# These match the tags that filters and mailing lists add to a subject, and SpamAssassin's report.
_TAG = re.compile(r"\*+\s*spam\s*\*+|\[[^\]\s]{0,40}\]|\{spam\??\}", re.IGNORECASE)
_REPORT = re.compile(r"^SPAM: .*\n?", re.MULTILINE)


class _HtmlTextExtractor(HTMLParser):
    def __init__(self) -> None:
        super().__init__()
        self.parts: list[str] = []

    def handle_data(self, data: str) -> None:
        if self.cdata_elem not in ("script", "style"):
            self.parts.append(data)


def _decode(data: bytes | str, charset: str | None) -> str:
    if isinstance(data, str):
        return data.encode(errors="replace").decode()
    try:
        return data.decode(charset or "utf-8", "replace")
    except (LookupError, ValueError):
        return data.decode("utf-8", "replace")


def _iter_inline_parts(part: Message) -> Iterator[Message]:
    if part.get_content_disposition() == "attachment" or part.get_filename():
        return
    if part.get_content_maintype() == "multipart" and part.is_multipart():
        for inner in part.get_payload():
            yield from _iter_inline_parts(inner) if isinstance(inner, Message) else ()
    elif part.get_content_type() in ("text/plain", "text/html"):
        yield part


def _extract_text(part: Message) -> str:
    payload = part.get_payload(decode=True)
    text = _decode(payload if isinstance(payload, bytes) else "", part.get_content_charset())
    if part.get_content_type() == "text/html":
        extractor = _HtmlTextExtractor()
        # A malformed declaration stops the parser. The text before it is kept.
        with suppress(AssertionError):
            extractor.feed(text)
            extractor.close()
        text = " ".join(extractor.parts)
    return " ".join(_REPORT.sub("", text).split())


def _parse_message(data: bytes, unwanted: bool) -> dict[str, Any]:
    """Return a message's row. Both classes use this, so that only their words differ."""
    message, subject = email.message_from_bytes(data), ""
    with suppress(HeaderParseError):
        subject = "".join(_decode(*part) for part in decode_header(message.get("subject", "")))
    parts = _iter_inline_parts(message)
    plain_first = sorted(parts, key=lambda part: part.get_content_type() != "text/plain")
    if not (body := next(filter(None, map(_extract_text, plain_first)), "")):
        return {EXCLUSION_KEY: "no text"}
    subject = " ".join(_TAG.sub("", subject).split())
    return {
        "subject": subject,
        "body": body,
        "campaign": fingerprint_campaign(body),
        "unwanted": unwanted,
    }


def _iter_spamassassin(raw: Raw, kind: str) -> Iterator[bytes]:
    """Yield the messages in folders such as `easy_ham`, or else in the published archives."""
    loose = [path for path in raw.files(f"*{kind}*/*") if path.name != "cmds"]
    yield from (path.read_bytes() for path in loose)
    for archive in () if loose else raw.files(f"*{kind}*.tar.bz2"):
        with tarfile.open(archive) as tar:
            for member in tar:
                stream = tar.extractfile(member) if member.isfile() else None
                if stream is not None and Path(member.name).name != "cmds":
                    yield stream.read(limits.LINE_BYTES)


def read_spamassassin(raw: Raw) -> Iterator[tuple[str, dict[str, Any]]]:
    for kind in ("ham", "spam"):
        for data in _iter_spamassassin(raw, kind):
            yield SINGLE_SPLIT, _parse_message(data, kind == "spam")


def read_nazario(raw: Raw) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield phishing, split by year, and SpamAssassin's ham, split by a hash of its campaign."""
    for year, split in _YEARS.items():
        for path in raw.files(f"phishing*{year}*"):
            with closing(mailbox.mbox(path, create=False)) as box:
                messages = (box.get_bytes(key) for key in box.iterkeys())
                yield from ((split, _parse_message(data, True)) for data in messages)
    ham = list(_iter_spamassassin(Raw(raw.folder.parent / "spamassassin", raw.read), "ham"))
    if not ham:
        raise ValueError("its ham comes from a folder spamassassin beside it, which has none")
    for row in (_parse_message(data, False) for data in ham):
        draw = crc32(row.get("campaign", "").encode()) % 10
        yield "train" if draw < 7 else "validation" if draw < 8 else "test", row
