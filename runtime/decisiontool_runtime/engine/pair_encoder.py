"""Reads evidence and a claim together, with a natural language inference model's graph."""

from collections.abc import Sequence
from functools import cached_property
from itertools import chain
from typing import Self

from tokenizers import Encoding, Tokenizer

from decisiontool_runtime.arrays import Matrix
from decisiontool_runtime.engine.caching import KEY_SEPARATOR, VectorCache
from decisiontool_runtime.engine.graph import Graph

_CHARACTERS_PER_TOKEN = 8


class PairTokenizer:
    """Tokenizes pairs, truncating the longer text of each to fit the window."""

    def __init__(self, graph: Graph, max_tokens: int) -> None:
        self._graph, self.window = graph, min(max_tokens, graph.max_length)

    @cached_property
    def _tokenizer(self) -> Tokenizer:
        tokenizer, _, side = self._graph.load_tokenizer()
        tokenizer.enable_truncation(self.window, direction=side)
        return tokenizer

    def encode(self, pairs: Sequence[tuple[str, str]]) -> list[Encoding]:
        cut = {text: self._shorten(text) for text in set(chain.from_iterable(pairs))}
        return list(self._tokenizer.encode_batch_fast([(cut[a], cut[b]) for a, b in pairs]))

    def count_tokens(self, pairs: Sequence[tuple[str, str]]) -> list[int]:
        """Return each pair's token count, which is one above the window if it doesn't fit."""
        return [self.window + 1 if x.overflowing else len(x) for x in self.encode(pairs)]

    def _shorten(self, text: str) -> str:
        """Cut a long text to two windows, so that it isn't tokenized in full for every claim."""
        if len(text) < _CHARACTERS_PER_TOKEN * self.window:
            return text
        rest = self._tokenizer.encode(text, add_special_tokens=False).overflowing
        cuts_end = len(rest) > 1 and self._graph.truncation_side == "right"
        return text[: rest[0].offsets[-1][1]] if cuts_end else text


class PairEncoder:
    def __init__(self, graph: Graph, tokenizer: PairTokenizer, vectors: VectorCache) -> None:
        self.graph, self.tokenizer, self._vectors = graph, tokenizer, vectors

    def __deepcopy__(self, memo: object) -> Self:
        """The encoder is frozen, so the copies of a head share it and its cache."""
        return self

    def read(self, pairs: Sequence[tuple[str, str]]) -> Matrix:
        """Return [pairs, 3 + hidden] for distinct pairs: the verdicts' logits, and features."""

        def compute(missing: list[int]) -> Matrix:
            encoded = self.tokenizer.encode([pairs[i] for i in missing])
            return self.graph.run(
                [{"input_ids": x.ids, "token_type_ids": x.type_ids} for x in encoded]
            )

        return self._vectors.load(list(map(KEY_SEPARATOR.join, pairs)), compute)
