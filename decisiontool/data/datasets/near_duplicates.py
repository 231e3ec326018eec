"""When two states count as one, and which records must therefore stay together."""

import re
import unicodedata
from collections.abc import Hashable, Iterable, Iterator
from contextlib import suppress
from typing import Any

from decisiontool.data.media_files import identify_file
from decisiontool.schema import media
from decisiontool.schema.records import Content, Structured, as_text
from decisiontool.schema.stored_states import pack_state

MIN_PART_CHARACTERS = 40

_VARYING = re.compile(r"(?:https?://|www\.)\S+|\S{1,64}@\S+|\d+", re.IGNORECASE)


class _PunctuationMap(dict[int, str]):
    """Punctuation and currency signs as spaces, for `str.translate`."""

    def __missing__(self, code: int) -> str:
        # By category, since a regular expression's \W would also drop emoji and Indic vowel signs.
        dropped = unicodedata.category(chr(code)).startswith(("P", "Sc"))
        return self.setdefault(code, " " if dropped else chr(code))


_SPACED = _PunctuationMap()


def fingerprint(state: Content, structured: Structured | None = None) -> str:
    """Equal for texts that differ only in case, punctuation, currency signs and spacing.

    A media file counts by its content. Structured fields must be exactly the same.
    """
    with suppress(ValueError):
        state = media.map_media_files(state, identify_file)
    text = as_text(state if isinstance(state, str) else _numbers_spelt(state))
    plain = " ".join(text.casefold().translate(_SPACED).split()) or text
    return pack_state(plain, structured) if structured else plain


def _numbers_spelt(value: Any) -> Any:
    """Signs and decimal points as letters, so that -18 isn't 18."""
    if isinstance(value, dict):
        return {key: _numbers_spelt(each) for key, each in value.items()}
    if isinstance(value, list):
        return list(map(_numbers_spelt, value))
    return str(value).replace("-", "m").replace(".", "p") if type(value) in (int, float) else value


def iter_texts(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for each in value.values() if isinstance(value, dict) else value:
            yield from iter_texts(each)


def fingerprint_parts(state: Content) -> list[str]:
    """The fingerprints of the texts inside it, less any so short that they may match by chance."""
    texts = [] if isinstance(state, str) else list(iter_texts(state))
    return [
        fingerprint(text) for text in texts if len(texts) == 1 or len(text) >= MIN_PART_CHARACTERS
    ]


def fingerprint_campaign(state: Content) -> str:
    """Equal for messages that differ only in their links, addresses and numbers as well."""
    return fingerprint(_VARYING.sub("0", media.extract_text(state)))


def find_components(items: Iterable[Iterable[Hashable]]) -> list[int]:
    """For each item, the first that it is joined to through any chain of shared keys."""
    parents: list[int] = []
    owners: dict[Hashable, int] = {}

    def root(item: int) -> int:
        while parents[item] != item:
            parents[item] = parents[parents[item]]
            item = parents[item]
        return item

    for item, keys in enumerate(items):
        parents.append(item)
        for key in keys:
            first, second = sorted((root(item), root(owners.setdefault(key, item))))
            parents[second] = first
    return list(map(root, range(len(parents))))
