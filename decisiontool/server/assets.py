"""A request's images: out of its body, into files of our own naming, and into its state."""

import base64
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from decisiontool import limits
from decisiontool.errors import InputError
from decisiontool.schema.media import list_media_keys
from decisiontool.schema.records import Content
from decisiontool.server import http_errors
from decisiontool.server.schemas import Asset, SystemOneRequest

_SUFFIXES = {b"\x89PNG\r\n\x1a\n": ".png", b"\xff\xd8\xff": ".jpg"}


@contextmanager
def attach_images(sent: SystemOneRequest, parts: Mapping[str, bytes]) -> Iterator[SystemOneRequest]:
    """The request as heads read it: no placeholders, and `images` in its state."""
    assets = sent.assets or {}
    if len(assets) > limits.FILES_PER_STATE:
        raise http_errors.make_error(f"there are more than {limits.FILES_PER_STATE} images")
    if sorted(asset.part for asset in assets.values() if asset.part is not None) != sorted(parts):
        raise http_errors.make_error("each part must belong to exactly one asset, which names it")
    if not assets:
        _refuse_files(sent.state)
        yield sent
        return
    images = {name: _content(name, asset, parts) for name, asset in assets.items()}
    bare, used = _without_placeholders(sent, list(assets))
    _refuse_files(bare.state)
    with TemporaryDirectory(prefix="decisiontool-") as folder:
        paths = {name: Path(folder, f"{i}{_suffix(name, images[name])}") for i, name in used}
        for name, path in paths.items():
            path.write_bytes(images[name])
        try:
            yield bare.model_copy(update={"state": _with_images(bare.state, [*paths.values()])})
        except InputError as error:
            said = error.summary
            for name, path in paths.items():
                said = said.replace(str(path), name)
            raise (error if said == error.summary else InputError(said)) from None


def _refuse_files(state: Content) -> None:
    """Even unopened now, a path that was logged would be opened by the next training."""
    if named := list_media_keys(state):
        raise http_errors.make_error(
            f"state.{named[0]} names a file or a link, and this server opens neither. Send "
            "images under assets, or give that key another name to have it read as text"
        )


def _content(name: str, asset: Asset, parts: Mapping[str, bytes]) -> bytes:
    if asset.part is not None:
        return parts[asset.part]
    for key in ("data_base64", "format"):
        if getattr(asset, key) is None:
            raise http_errors.make_validation_error(
                [(("assets", name, key), "Field required", "missing")]
            )
    try:
        return base64.b64decode(asset.data_base64 or "", validate=True)
    except ValueError:
        raise http_errors.make_error(f"the image {name} isn't bare base64") from None


def _suffix(name: str, image: bytes) -> str:
    for start, suffix in _SUFFIXES.items():
        if image.startswith(start):
            return suffix
    raise http_errors.make_error(f"the image {name} is neither PNG nor JPEG")


def _without_placeholders(
    sent: SystemOneRequest, names: list[str]
) -> tuple[SystemOneRequest, list[tuple[int, str]]]:
    """SDKs make them up afresh for each request, so as text they would only be noise."""
    pattern = re.compile("|".join(map(re.escape, sorted(names, key=len, reverse=True))))
    in_state, questions, by_question = list[str](), {}, list[set[str]]()
    state = _stripped(sent.state, pattern, in_state)
    for key, question in sent.questions.items():
        own, in_criteria = list[str](), list[str]()
        _stripped(question.criteria, pattern, in_criteria)
        if in_criteria:
            raise http_errors.make_error(
                f"{key}: no head reads an image as an option, only as the state"
            )
        instructions = _stripped(question.instructions, pattern, own)
        questions[key] = question.model_copy(update={"instructions": instructions or None})
        by_question.append({*in_state, *own})
    for name in names:
        if not all(name in own for own in by_question):
            raise http_errors.make_error(
                f"the placeholder {name} must stand in the state, or in every question's "
                "instructions"
            )
    used = list(enumerate(dict.fromkeys([*in_state, *names])))
    return sent.model_copy(update={"state": state, "questions": questions}), used


def _stripped(value: Any, pattern: re.Pattern[str], found: list[str]) -> Any:
    """Whatever held nothing but placeholders goes with them."""
    if isinstance(value, str):
        found += (own := pattern.findall(value))
        return pattern.sub("", value).strip() if own else value
    if not isinstance(value, dict | list):
        return value
    pairs = value.items() if isinstance(value, dict) else enumerate(value)
    changed = ((key, old, _stripped(old, pattern, found)) for key, old in pairs)
    kept = {key: new for key, old, new in changed if new or not old}
    return kept if isinstance(value, dict) else list(kept.values())


def _with_images(state: Content, paths: list[Path]) -> Content:
    if not isinstance(state, dict) or "images" in state:
        state = {"text": state} if state else {}
    return state | {"images": list(map(str, paths))}
