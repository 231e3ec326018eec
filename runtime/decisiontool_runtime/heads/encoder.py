"""Computes the answers of the `encoder` head.

    logit = scale * cos(x + xW, e + d)

x embeds the state, and e embeds the option's name and description. W is the learned projection, and
d is the option's learned offset.
"""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple, TypeAlias, get_args

import numpy as np
from safetensors.numpy import load_file, save_file

from decisiontool_runtime.arrays import (
    FieldLogits,
    Flags,
    Floats,
    Ints,
    Matrix,
    compact_table,
    deduplicate,
    deduplicate_rows,
)
from decisiontool_runtime.engine.chunking import Chunker
from decisiontool_runtime.engine.text_encoder import DeviceUsage, TextEncoder, embed_jointly
from decisiontool_runtime.heads import option_text
from decisiontool_runtime.heads.option_text import OffsetIndex, OptionIdentity
from decisiontool_runtime.heads.scorer import Scorer, inline_structured, wrap_logits
from decisiontool_runtime.heads.support import Fit, Support
from decisiontool_runtime.schema.distinct import deduplicate_fields
from decisiontool_runtime.schema.records import Field, Kind, Option, Record, as_text

WEIGHTS_FILE, OPTIONS_FILE = "weights.safetensors", "options.json"

Overlong: TypeAlias = Literal["chunk", "truncate", "defer"]

_HANDLING: dict[Overlong, Literal["chunked", "truncated", "deferred"]] = {
    "chunk": "chunked",
    "truncate": "truncated",
    "defer": "deferred",
}
_FIELDS_PER_BATCH = 1024
_MAX_CACHED_OPTIONS = 2000


@dataclass(frozen=True)
class EncoderWeights:
    slots: OffsetIndex
    offsets: Matrix
    """[slots, D]"""
    projection: Matrix
    """[D, D], or [D, 0] if the head has no projection."""
    log_scale: Matrix

    @classmethod
    def create(cls, size: int, scale: float, *, projects: bool) -> "EncoderWeights":
        """Return an untrained head's weights."""
        offsets, projection = np.zeros((0, size), "f4"), np.zeros((size, size * projects), "f4")
        return cls(OffsetIndex([]), offsets, projection, np.array(math.log(scale), "f4"))

    @classmethod
    def load(cls, folder: Path, size: int) -> "EncoderWeights":
        identities = [OptionIdentity(*x) for x in json.loads((folder / OPTIONS_FILE).read_bytes())]
        tensors = load_file(folder / WEIGHTS_FILE)
        offsets = tensors["offsets"].reshape(len(identities), size)
        projection = tensors["projection"].reshape(size, size if tensors["projection"].size else 0)
        return cls(OffsetIndex(identities), offsets, projection, tensors["log_scale"].reshape(()))

    def save(self, folder: Path) -> None:
        tensors = {"offsets": self.offsets, "projection": self.projection}
        save_file(tensors | {"log_scale": self.log_scale}, folder / WEIGHTS_FILE)
        (folder / OPTIONS_FILE).write_text(json.dumps(list(self.slots.index)), encoding="utf-8")


class OptionTable(NamedTuple):
    """The distinct options of some fields."""

    columns: Ints
    """[fields, K]: each option's index among the distinct options, padded with -1."""
    embeddings: Matrix
    """[options, D]. With `label_cosine`, an independent label's "no" is all zeros."""
    slots: Ints
    """Each option's row of the offsets, or -1 if it has no offset."""


def embed_options(
    fields: Sequence[Field], encoders: Sequence[TextEncoder], slots: OffsetIndex, blank_no: bool
) -> OptionTable:
    """Embed the fields' options. With `blank_no`, an independent label's "no" has no text."""

    def describe(field: Field, option: Option) -> tuple[str | None, int]:
        is_blank = blank_no and option_text.is_negated_label(field, option)
        text = None if is_blank else option_text.format_option_text(field, option)
        return text, slots.find(option_text.identify_option(field, option))

    options, columns = deduplicate_rows([[describe(f, x) for x in f.options] for f in fields])
    texts, text_index = deduplicate(text for text, _ in options if text is not None)
    embedded = embed_jointly(encoders, texts)
    vectors = np.zeros((len(options), embedded.shape[1]), np.float32)
    vectors[[text is not None for text, _ in options]] = embedded[text_index]
    return OptionTable(columns, vectors, np.array([slot for _, slot in options]))


def measure_fits(chunker: Chunker, records: Sequence[Record], overlong: Overlong) -> list[Fit]:
    fits = []
    for chunks in chunker.iter_chunks([as_text(record.state) for record in records]):
        tokens = sum(map(len, chunks if overlong == "chunk" else chunks[:1]))
        fits.append(Fit(tokens, _HANDLING[overlong] if len(chunks) > 1 else None))
    return fits


class _OptionVectors(NamedTuple):
    fields: Sequence[Field]
    """Kept so that the ids of the fields, which are the cache's key, stay in use."""
    columns: Ints
    vectors: Floats
    """[options, D]: the unit vector of e + d, or d alone for a blank option."""
    bias: Floats

    @property
    def size(self) -> int:
        """The number of options, counting an option once for each field that offers it."""
        return self.columns.size


class EncoderScorer(Scorer):
    """Computes in float64, so that the size of a batch doesn't reach the float32 logits."""

    name = "encoder"

    def __init__(
        self,
        encoders: Sequence[TextEncoder],
        weights: EncoderWeights,
        overlong: Overlong,
        label_cosine: float | None,
        tuned: TextEncoder | None = None,
    ) -> None:
        """`tuned` embeds the states, if their encoder was trained. Options are always frozen."""
        self.encoders, self.weights, self._tuned = encoders, weights, tuned
        self._overlong, self._label_cosine = overlong, label_cosine
        self._scale = math.exp(weights.log_scale)
        # The last row is the offset of slot -1.
        self._offsets = np.pad(weights.offsets, ((0, 1), (0, 0)))
        self._projection = weights.projection.astype(float) if weights.projection.any() else None
        self._options: dict[tuple[int, ...], _OptionVectors] = {}

    @property
    def supports(self) -> Support:
        return Support(frozenset(get_args(Kind)), any_length=self._overlong == "chunk")

    @property
    def is_frozen_encoder(self) -> bool:
        return self._tuned is None

    def measure_device(self) -> DeviceUsage:
        return self.encoders[0].engine.measure_device()

    def fits(self, records: Sequence[Record]) -> list[Fit]:
        records = inline_structured(self.supports, records)
        return measure_fits(self.encoders[0].chunker, records, self._overlong)

    def embed(self, records: Sequence[Record]) -> Matrix:
        texts, text_index = deduplicate(as_text(record.state) for record in records)
        return embed_jointly(self.encoders, texts)[text_index]

    def score(self, records: Sequence[Record]) -> FieldLogits:
        records = inline_structured(self.supports, records)
        fields, field_index = deduplicate_fields(records)
        options = self._get_option_vectors(fields)
        texts, text_index = deduplicate(as_text(record.state) for record in records)
        states = embed_jointly([self._tuned] if self._tuned else self.encoders, texts)
        state_index = np.repeat(text_index, [len(record.fields) for record in records])
        logits = np.empty((len(field_index), options.columns.shape[1]), np.float32)
        for start in range(0, len(logits), _FIELDS_PER_BATCH):
            batch = slice(start, start + _FIELDS_PER_BATCH)
            x = states[state_index[batch]].astype(np.float64)
            x = _normalize(x if self._projection is None else x + x @ self._projection)
            table = options.columns[field_index[batch]]
            # Where rows have options of their own, a batch needs only a few of all the options.
            used, columns = compact_table(table) if len(fields) > 1 else (slice(None), table)
            cosines = x @ options.vectors[used].T + options.bias[used]
            picked = np.take_along_axis(cosines, columns, axis=1)
            logits[batch] = np.where(table >= 0, self._scale * picked, -np.inf)
        return wrap_logits(logits)

    def _get_option_vectors(self, fields: Sequence[Field]) -> _OptionVectors:
        """Reuse earlier results, since a server is asked the same questions again and again.

        Fields are compared by identity, since equal descriptions can differ in their keys' order.
        """
        if (cached := self._options.get(key := tuple(map(id, fields)))) is not None:
            return cached
        blank_no = self._label_cosine is not None
        table = embed_options(fields, self.encoders, self.weights.slots, blank_no)
        is_blank: Flags = np.count_nonzero(table.embeddings, axis=1) == 0
        shifted = table.embeddings.astype(np.float64) + self._offsets[table.slots]
        vectors = np.where(is_blank[:, None], shifted, _normalize(shifted))
        result = _OptionVectors(
            fields, table.columns, vectors, np.where(is_blank, self._label_cosine or 0.0, 0.0)
        )
        if result.size <= _MAX_CACHED_OPTIONS:
            kept = self._options  # Other threads may be reading it, so it is replaced whole.
            is_full = sum(x.size for x in kept.values()) + result.size > _MAX_CACHED_OPTIONS
            self._options = ({} if is_full else kept) | {key: result}
        return result


def _normalize(vectors: Floats) -> Floats:
    scaled: Floats = vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)
    return scaled
