"""Reads a request's body into JSON and files, with a limit on every step's size and time."""

import asyncio
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar

from python_multipart import MultipartParser
from python_multipart.exceptions import FormParserError
from python_multipart.multipart import parse_options_header
from starlette.requests import Request

from decisiontool.server import limits
from decisiontool.server.assets import check_image_count
from decisiontool.server.background import parse_in_background
from decisiontool.server.http_errors import ApiError, InvalidBodyError, make_too_long_error
from decisiontool.server.middleware import COUNT_BYTES_KEY
from decisiontool_runtime.parsing import json_values

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

T = TypeVar("T")

_JSON_PART = "request"
_MAX_ZSTD_FRAMES = 16
_TOO_LARGE = f"the body is larger than {limits.BODY_BYTES >> 20} MiB"
_MAX_INLINE_BYTES = 32 << 10
"""A body up to this size takes a few milliseconds to parse at most, so the event loop does that."""


async def read_body(
    request: Request, max_characters: int, parse: Callable[[Any, dict[str, bytes]], T]
) -> T:
    """Return `parse` of the body's JSON value, and of the other parts of a multipart body by name.

    A large body is decompressed and parsed on another thread.
    """
    content_type = request.headers.get("content-type", "application/json")
    media_type, parameters = parse_options_header(content_type)
    media_type = media_type.lower()
    if media_type not in (b"application/json", b"multipart/form-data"):
        raise ApiError("send Content-Type: application/json, or multipart/form-data", 415)
    encoding = request.headers.get("content-encoding", "identity").strip().lower()
    if encoding not in ("identity", "zstd"):
        raise ApiError("the only supported Content-Encoding is zstd", 415)
    body = await _receive(request)
    if encoding == "zstd":
        body = await _decompress_within_limit(body, request)

    def parse_body() -> T:
        if media_type == b"application/json":
            return parse(_parse_json(body, max_characters), {})
        parts = _split_parts(body, parameters.get(b"boundary", b""))
        if _JSON_PART not in parts:
            raise ApiError(f"a multipart body needs its JSON in a part named {_JSON_PART}")
        return parse(_parse_json(parts.pop(_JSON_PART), max_characters), parts)

    if len(body) <= _MAX_INLINE_BYTES:
        return parse_body()
    return await parse_in_background(parse_body, request)


async def _receive(request: Request) -> bytes:
    if int(request.headers.get("content-length", 0)) > limits.BODY_BYTES:
        raise ApiError(_TOO_LARGE, 413)
    body = bytearray()
    with suppress(TimeoutError):
        async with asyncio.timeout(limits.BODY_SECONDS):
            async for block in request.stream():
                body += block
                if len(body) > limits.BODY_BYTES:
                    raise ApiError(_TOO_LARGE, 413)
        return bytes(body)
    raise ApiError(f"the body took more than {limits.BODY_SECONDS} s to arrive", 408)


async def _decompress_within_limit(body: bytes, request: Request) -> bytes:
    output = _decompress(body, _MAX_INLINE_BYTES) if len(body) <= _MAX_INLINE_BYTES else None
    if output is None:
        output = await parse_in_background(lambda: _decompress(body, limits.BODY_BYTES), request)
    if output is None:
        raise ApiError(f"{_TOO_LARGE} once decompressed", 413)
    request.scope[COUNT_BYTES_KEY](len(output))
    return output


def _decompress(body: bytes, max_bytes: int) -> bytes | None:
    """Return the decompressed body, or None if it has more than `max_bytes`."""
    output = b""
    with suppress(zstd.ZstdError):
        for _ in range(_MAX_ZSTD_FRAMES):
            frame = zstd.ZstdDecompressor()
            output += frame.decompress(body, max_bytes + 1 - len(output))
            if len(output) > max_bytes:
                return None
            if not frame.eof:
                break
            if not (body := frame.unused_data):
                return output
    raise ApiError(f"the body isn't complete zstd data of at most {_MAX_ZSTD_FRAMES} frames")


def _split_parts(body: bytes, boundary: bytes) -> dict[str, bytes]:
    parts: dict[str, bytes] = {}
    headers: dict[bytes, bytes] = {}
    name, value, content = bytearray(), bytearray(), bytearray()

    def append_to(target: bytearray) -> Callable[[bytes, int, int], None]:
        return lambda data, start, end: target.extend(data[start:end])

    def end_header() -> None:
        headers[bytes(name).lower()] = bytes(value)
        del name[:], value[:]

    def end_part() -> None:
        _, parameters = parse_options_header(headers.pop(b"content-disposition", b""))
        part_name = parameters.get(b"name", b"").decode(errors="replace")
        if part_name in parts:
            raise ApiError(f"two parts are named {part_name!r}")
        check_image_count(len(parts))  # One of the parts, counting this one, is the JSON.
        parts[part_name] = bytes(content)
        del content[:]

    ended = []
    with suppress(FormParserError):
        MultipartParser(
            boundary,
            {
                "on_header_field": append_to(name),
                "on_header_value": append_to(value),
                "on_header_end": end_header,
                "on_part_data": append_to(content),
                "on_part_end": end_part,
                "on_end": lambda: ended.append(True),
            },
        ).write(body)
    if not ended:
        raise ApiError("the multipart body is malformed or truncated")
    return parts


def _parse_json(body: bytes, max_characters: int) -> Any:
    # Each of these characters costs the parser a value. Only base64, which has none of them, can
    # make a valid body this large.
    is_large, digits = len(body) > max_characters, 0
    if is_large and sum(map(body.count, b",[{")) > max_characters:
        raise make_too_long_error(max_characters)

    def count_digits(number: str) -> str:
        """Stop early, since converting megabytes of numbers would hold up every other thread."""
        nonlocal digits
        if (digits := digits + len(number)) > max_characters:
            raise make_too_long_error(max_characters)
        return number

    try:
        return json_values.parse(body.decode("utf-8-sig"), count_digits if is_large else None)
    except UnicodeDecodeError:
        message = "this isn't UTF-8 text"
    except ValueError as error:
        message = json_values.describe_error(error)
    raise InvalidBodyError([((), message, "json_invalid")])
