"""Splits the tokens of a text into chunks that fit an encoder's window."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TypeAlias

from tokenizers import Encoding, Tokenizer, normalizers

from decisiontool_runtime.engine.graph import LoadedTokenizer
from decisiontool_runtime.errors import InputError

Chunks: TypeAlias = list[list[int]]
"""A text's token ids, in as many pieces as the model's window needs."""

_TEXTS_PER_PART = 1024


@dataclass(frozen=True)
class ChunkSettings:
    max_tokens: int
    prefix: str = ""
    chunked: bool = True
    """Whether all of a long text is read, or only its first window."""
    prefix_every_chunk: bool = True
    lower_case: bool = False

    @property
    def repeats_prefix(self) -> bool:
        return self.prefix_every_chunk and bool(self.prefix)


class Chunker:
    """Loads its tokenizer on first use, which training on cached features never comes to."""

    def __init__(self, load: Callable[[], LoadedTokenizer], settings: ChunkSettings) -> None:
        self._load, self.settings = load, settings
        self._recent: dict[str, Chunks] = {}

    @cached_property
    def tokenizer(self) -> Tokenizer:
        """A tokenizer that encodes a text as its first chunk, with the rest `overflowing`."""
        tokenizer, max_length, side = self._load()
        tokenizer.no_padding()
        # The prefix is at the text's start, so it must be kept even if the model cuts on the left.
        direction = "right" if self.settings.repeats_prefix else side
        tokenizer.enable_truncation(min(self.settings.max_tokens, max_length), direction=direction)
        if self.settings.lower_case:
            steps = [normalizers.Lowercase(), tokenizer.normalizer]
            tokenizer.normalizer = normalizers.Sequence([x for x in steps if x is not None])
        return tokenizer

    def iter_chunks(self, texts: Sequence[str]) -> Iterator[Chunks]:
        """Yield all the chunks of each text, whether or not the model reads them."""
        for start in range(0, len(texts), _TEXTS_PER_PART):
            part, known = texts[start : start + _TEXTS_PER_PART], self._recent
            # A batch's tokens are counted just before it is embedded, so the last part is kept.
            if not all(text in known for text in part):
                encoded = self.tokenizer.encode_batch_fast([self.settings.prefix + x for x in part])
                self._recent = known = dict(zip(part, map(self._split, encoded), strict=True))
            yield from (known[text] for text in part)

    def _split(self, first: Encoding) -> Chunks:
        if self.settings.repeats_prefix and first.overflowing:
            return self._rechunk_with_prefix(first)
        return [first.ids, *(rest.ids for rest in first.overflowing)]

    def tokenize(self, texts: Sequence[str]) -> list[Chunks]:
        """Return the chunks of each text that the model reads: all, or only the first."""
        return [x if self.settings.chunked else x[:1] for x in self.iter_chunks(texts)]

    def _rechunk_with_prefix(self, first: Encoding) -> Chunks:
        """Split the first chunk's overflow again, so that every chunk starts with the prefix."""
        prefix = self.settings.prefix
        # The prefix's last space belongs to the next word's token, in tokenizers that keep spaces.
        repeated = self.tokenizer.encode(prefix.rstrip(" "), add_special_tokens=False).ids
        body = [i for i, special in enumerate(first.special_tokens_mask) if not special]
        if (room := len(body) - len(repeated)) < 1:
            raise InputError(
                f"The prefix {prefix!r} fills the window of {len(first)} tokens. Shorten "
                "head.prefix, or widen the window."
            )
        before, after = first.ids[: body[0]] + repeated, first.ids[body[-1] + 1 :]
        rest = [i for part in first.overflowing for i in part.ids[body[0] : len(part) - len(after)]]
        starts = range(0, len(rest), room)
        return [first.ids, *(before + rest[i : i + room] + after for i in starts)]
