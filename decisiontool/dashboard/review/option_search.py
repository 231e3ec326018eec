"""Gives each option a key where there are few, and ranks them by a query where there are many."""

import re
from collections.abc import Sequence

from textual.fuzzy import FuzzySearch

from decisiontool_runtime.schema.records import Field, Option, as_text

_DIGITS = "123456789"
# Textual's matcher tries every placing of the query's letters, which is slow on a long name.
_MATCHED_CHARACTERS = 60


def assign_keys(field: Field, options: Sequence[Option]) -> dict[str, Option]:
    """Return the options by their keys, or no keys if the options must be searched."""
    if field.kind in ("noul", "independent"):
        return {option.name[0]: option for option in options}
    # An option that is named 3 would be confusing under any other key.
    own = {option.name: option for option in options if option.name in {"0", *_DIGITS}}
    if len(own) == len(options):
        return own
    return dict(zip(_DIGITS, options, strict=False)) if len(options) <= len(_DIGITS) else {}


def rank_options(options: Sequence[Option], query: str) -> list[Option]:
    """Return the options that match each word of the query, best first.

    A word matches a name fuzzily, or a description literally. An exact name is always first.
    """
    search, phrase = FuzzySearch(), _split_words(query)

    def score(option: Option) -> tuple[bool, bool, bool, float, int] | None:
        name, description = _split_words(option.name), as_text(option.description).casefold()
        scores = [
            search.match(word, name if word in name else name[:_MATCHED_CHARACTERS])[0]
            or 0.1 * (word in description)
            for word in phrase.split()
        ]
        if not all(scores):
            return None
        return option.name == query, name == phrase, phrase in name, sum(scores), -len(name)

    if not phrase:
        return [option for option in options if query.strip() in option.name]
    scored = [(rank, option) for option in options if (rank := score(option))]
    return [option for _, option in sorted(scored, key=lambda pair: pair[0], reverse=True)]


def _split_words(text: str) -> str:
    return " ".join(re.sub(r"_|(?<=\w)-(?=\w)", " ", text.casefold()).split())
