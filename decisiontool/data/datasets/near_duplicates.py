"""Decides when two states count as the same, and which records must therefore share a split."""

import re
import unicodedata
from collections.abc import Hashable, Iterable, Iterator
from contextlib import suppress
from typing import Any

from decisiontool.data.media_files import identify_file
from decisiontool_runtime.schema import media
from decisiontool_runtime.schema.records import Content, Structured, as_text
from decisiontool_runtime.schema.stored_states import pack_state

MIN_PART_CHARACTERS = 40

_LINKS_AND_NUMBERS = re.compile(r"(?:https?://|www\.)\S+|\S{1,64}@\S+|\d+", re.IGNORECASE)


class _PunctuationMap(dict[int, str]):
    """A `str.translate` table that turns punctuation and currency signs into spaces."""

    def __missing__(self, code: int) -> str:
        # Use Unicode categories, because the pattern \W would also drop emoji and Indic vowel
        # signs.
        dropped = unicodedata.category(chr(code)).startswith(("P", "Sc"))
        return self.setdefault(code, " " if dropped else chr(code))


_PUNCTUATION_TO_SPACE = _PunctuationMap()


def fingerprint(state: Content, structured: Structured | None = None) -> str:
    """Return a key that ignores case, punctuation, currency signs and spacing.

    A media file is compared by its content. Structured fields must be exactly the same.
    """
    with suppress(ValueError):
        state = media.map_media_files(state, identify_file)
    text = as_text(state if isinstance(state, str) else _spell_numbers(state))
    plain = " ".join(text.casefold().translate(_PUNCTUATION_TO_SPACE).split()) or text
    return pack_state(plain, structured) if structured else plain


def _spell_numbers(value: Any) -> Any:
    """Write signs and decimal points as letters, so that -18 and 18 get different fingerprints."""
    if isinstance(value, dict):
        return {key: _spell_numbers(item) for key, item in value.items()}
    if isinstance(value, list):
        return list(map(_spell_numbers, value))
    return str(value).replace("-", "m").replace(".", "p") if type(value) in (int, float) else value


def iter_texts(value: Any) -> Iterator[str]:
    """Yield every string in a JSON value, at any depth."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from iter_texts(item)


def fingerprint_parts(state: Content) -> list[str]:
    """Fingerprint each text in a state, except any that is short enough to match by chance."""
    texts = [] if isinstance(state, str) else list(iter_texts(state))
    return [fingerprint(t) for t in texts if len(texts) == 1 or len(t) >= MIN_PART_CHARACTERS]


def fingerprint_campaign(state: Content) -> str:
    """Return a fingerprint that also ignores links, email addresses and numbers."""
    return fingerprint(_LINKS_AND_NUMBERS.sub("0", media.extract_text(state)))


def find_components(items: Iterable[Iterable[Hashable]]) -> list[int]:
    """Return, for each item, the index of the first item linked to it by shared keys."""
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
