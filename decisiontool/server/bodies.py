"""From a request's bytes to its JSON and its files, with no step unbounded."""

import asyncio
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from python_multipart import MultipartParser
from python_multipart.exceptions import FormParserError
from python_multipart.multipart import parse_options_header
from starlette.requests import Request

from decisiontool import limits
from decisiontool.data import json_values
from decisiontool.server import http_errors
from decisiontool.server.http_errors import ApiError
from decisiontool.server.middleware import COUNT_BYTES_KEY

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

_JSON_PART = "request"
_MAX_ZSTD_FRAMES = 16


async def read_body(request: Request, most_characters: int) -> tuple[Any, dict[str, bytes]]:
    """The JSON, and any other parts by name."""
    kind, given = parse_options_header(request.headers.get("content-type", "application/json"))
    kind = kind.lower()
    if kind not in (b"application/json", b"multipart/form-data"):
        raise http_errors.make_error(
            "send Content-Type: application/json, or multipart/form-data", 415
        )
    encoding = request.headers.get("content-encoding", "identity").strip().lower()
    if encoding not in ("identity", "zstd"):
        raise http_errors.make_error("the only Content-Encoding that is read is zstd", 415)
    body = await _received(request)
    if encoding == "zstd":
        body = _decompressed(body)
        request.scope[COUNT_BYTES_KEY](len(body))
    if kind == b"application/json":
        return _json(body, most_characters), {}
    parts = _parts(body, given.get(b"boundary", b""))
    if _JSON_PART not in parts:
        raise http_errors.make_error(
            f"a multipart body needs its JSON in a part named {_JSON_PART}"
        )
    return _json(parts.pop(_JSON_PART), most_characters), parts


def _too_large(when: str = "") -> ApiError:
    return http_errors.make_error(
        f"the body is larger than {limits.BODY_BYTES >> 20} MiB{when}", 413
    )


async def _received(request: Request) -> bytes:
    if int(request.headers.get("content-length", 0)) > limits.BODY_BYTES:
        raise _too_large()
    body = bytearray()
    with suppress(TimeoutError):
        async with asyncio.timeout(limits.BODY_SECONDS):
            async for block in request.stream():
                body += block
                if len(body) > limits.BODY_BYTES:
                    raise _too_large()
        return bytes(body)
    raise http_errors.make_error(f"the body took more than {limits.BODY_SECONDS} s to arrive", 408)


def _decompressed(body: bytes) -> bytes:
    whole = b""
    with suppress(zstd.ZstdError):
        for _ in range(_MAX_ZSTD_FRAMES):
            frame = zstd.ZstdDecompressor()
            whole += frame.decompress(body, limits.BODY_BYTES + 1 - len(whole))
            if len(whole) > limits.BODY_BYTES:
                raise _too_large(" once decompressed")
            if not frame.eof:
                break
            if not (body := frame.unused_data):
                return whole
    raise http_errors.make_error(
        f"the body isn't whole zstd data, in at most {_MAX_ZSTD_FRAMES} frames"
    )


def _parts(body: bytes, boundary: bytes) -> dict[str, bytes]:
    parts: dict[str, bytes] = {}
    headers: dict[bytes, bytes] = {}
    name, value, content = bytearray(), bytearray(), bytearray()

    def into(target: bytearray) -> Callable[[bytes, int, int], None]:
        return lambda data, start, end: target.extend(data[start:end])

    def end_header() -> None:
        headers[bytes(name).lower()] = bytes(value)
        del name[:], value[:]

    def end_part() -> None:
        _, about = parse_options_header(headers.pop(b"content-disposition", b""))
        own = about.get(b"name", b"").decode(errors="replace")
        if own in parts:
            raise http_errors.make_error(f"two parts are named {own!r}")
        if len(parts) > limits.FILES_PER_STATE:
            raise http_errors.make_error(f"there are more than {limits.FILES_PER_STATE} images")
        parts[own] = bytes(content)
        del content[:]

    ended = []
    with suppress(FormParserError):
        MultipartParser(
            boundary,
            {
                "on_header_field": into(name),
                "on_header_value": into(value),
                "on_header_end": end_header,
                "on_part_data": into(content),
                "on_part_end": end_part,
                "on_end": lambda: ended.append(True),
            },
        ).write(body)
    if not ended:
        raise http_errors.make_error("the multipart body is malformed, or cut short")
    return parts


def _json(body: bytes, most_characters: int) -> Any:
    # Only base64 makes a good body large, and it has none of these, each of which costs a value.
    if len(body) > most_characters and sum(map(body.count, b",[{")) > most_characters:
        raise http_errors.make_too_long_error(most_characters)
    try:
        return json_values.parse(body.decode("utf-8-sig"))
    except UnicodeDecodeError:
        why = "this isn't UTF-8 text"
    except ValueError as error:
        why = json_values.describe_error(error)
    raise http_errors.make_validation_error([((), why, "json_invalid")])
