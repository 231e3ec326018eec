"""Saves a request's images as temporary files, and names those files in its state."""

import base64
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from decisiontool.errors import InputError
from decisiontool.server.http_errors import ApiError, InvalidBodyError
from decisiontool.server.schemas import Asset, SystemOneRequest
from decisiontool_runtime.limits import FILES_PER_STATE
from decisiontool_runtime.schema.media import list_media_keys
from decisiontool_runtime.schema.records import Content

_SUFFIXES = {b"\x89PNG\r\n\x1a\n": ".png", b"\xff\xd8\xff": ".jpg"}


def check_image_count(count: int) -> None:
    if count > FILES_PER_STATE:
        raise ApiError(f"there are more than {FILES_PER_STATE} images")


@contextmanager
def attach_images(body: SystemOneRequest, parts: Mapping[str, bytes]) -> Iterator[SystemOneRequest]:
    """Yield the request as heads read it, with `images` in its state and no placeholders.

    The files are deleted on exit. Their names never come from the client.
    """
    assets = body.assets or {}
    check_image_count(len(assets))
    if sorted(asset.part for asset in assets.values() if asset.part is not None) != sorted(parts):
        raise ApiError("each part must be named by exactly one asset")
    if not assets:
        _refuse_paths(body.state)
        yield body
        return
    images = {name: _read_image(name, asset, parts) for name, asset in assets.items()}
    body, names = _remove_placeholders(body, list(assets))
    _refuse_paths(body.state)
    with TemporaryDirectory(prefix="decisiontool-") as folder:
        paths = {}
        for index, name in enumerate(names):
            paths[name] = Path(folder, f"{index}{_detect_suffix(name, images[name])}")
            paths[name].write_bytes(images[name])
        try:
            yield body.model_copy(update={"state": _add_images(body.state, [*paths.values()])})
        except InputError as error:
            # The client knows an image by its placeholder, and must not see the server's paths.
            message = error.summary
            for name, path in paths.items():
                message = message.replace(str(path), name)
            raise (error if message == error.summary else InputError(message)) from None


def _refuse_paths(state: Content) -> None:
    """Refuse a state that names a file or a link, which the next training would open."""
    if keys := list_media_keys(state):
        raise ApiError(
            f"state.{keys[0]} names a file or a link, and this server opens neither. Send "
            "images under assets, or give that key another name to have it read as text"
        )


def _read_image(name: str, asset: Asset, parts: Mapping[str, bytes]) -> bytes:
    if asset.part is not None:
        return parts[asset.part]
    if asset.data_base64 is None or asset.format is None:
        key = "data_base64" if asset.data_base64 is None else "format"
        raise InvalidBodyError([(("assets", name, key), "Field required", "missing")])
    try:
        return base64.b64decode(asset.data_base64, validate=True)
    except ValueError:
        raise ApiError(f"the image {name} isn't plain base64") from None


def _detect_suffix(name: str, image: bytes) -> str:
    for signature, suffix in _SUFFIXES.items():
        if image.startswith(signature):
            return suffix
    raise ApiError(f"the image {name} is neither PNG nor JPEG")


def _remove_placeholders(
    body: SystemOneRequest, names: list[str]
) -> tuple[SystemOneRequest, list[str]]:
    """Return the request without its placeholders, and the placeholders in the state's order.

    SDKs invent new placeholders for each request, so as text they would only be noise.
    """
    pattern = re.compile("|".join(map(re.escape, sorted(names, key=len, reverse=True))))
    in_state, questions, seen_by_all = list[str](), {}, set(names)
    state = _strip(body.state, pattern, in_state)
    for key, question in body.questions.items():
        in_instructions, in_criteria = list[str](), list[str]()
        _strip(question.criteria, pattern, in_criteria)
        if in_criteria:
            raise ApiError(f"{key}: an image can be part of the state, but can't be an option")
        instructions = _strip(question.instructions, pattern, in_instructions)
        questions[key] = question.model_copy(update={"instructions": instructions or None})
        seen_by_all &= {*in_state, *in_instructions}
    if unused := [name for name in names if name not in seen_by_all]:
        places = "in the state, or in every question's instructions"
        raise ApiError(f"the placeholder {unused[0]} must appear {places}")
    stripped = body.model_copy(update={"state": state, "questions": questions})
    return stripped, list(dict.fromkeys([*in_state, *names]))


def _strip(value: Any, pattern: re.Pattern[str], matches: list[str]) -> Any:
    """Return a JSON value without the pattern's matches, and append those to `matches`.

    An item that held nothing else is dropped too.
    """
    if isinstance(value, str):
        matches += (in_text := pattern.findall(value))
        return pattern.sub("", value).strip() if in_text else value
    if not isinstance(value, dict | list):
        return value
    pairs = value.items() if isinstance(value, dict) else enumerate(value)
    items = {key: new for key, old in pairs if (new := _strip(old, pattern, matches)) or not old}
    return items if isinstance(value, dict) else list(items.values())


def _add_images(state: Content, paths: list[Path]) -> Content:
    if not isinstance(state, dict) or "images" in state:
        state = {"text": state} if state else {}
    return state | {"images": list(map(str, paths))}
