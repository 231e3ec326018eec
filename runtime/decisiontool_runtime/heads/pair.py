"""Computes the answers of the `pair` head, which judges each claim as YES, NO or TBD."""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, get_args

import numpy as np
from safetensors.numpy import load_file

from decisiontool_runtime.arrays import FieldLogits, Floats, Matrix, log_softmax, to_unit_length
from decisiontool_runtime.engine.pair_encoder import PairEncoder
from decisiontool_runtime.heads.claim_pairs import PairTable, VerdictColumn
from decisiontool_runtime.heads.scorer import Scorer, inline_structured, wrap_logits
from decisiontool_runtime.heads.support import Fit, Support
from decisiontool_runtime.schema.records import Kind, Record
from decisiontool_runtime.schema.stored_options import hash_content

PROBES_FILE, MANIFEST_FILE = "probes.safetensors", "pair.json"

# These factors speed up learning. The biases and the scale get the larger one, because a step size
# that suits the weights would move them too slowly.
PROBE_GAIN, PROBE_BIAS_GAIN = 3.0, 5.0


@dataclass(frozen=True)
class ProbeWeights:
    """A frozen head's linear correction of each claim's verdicts. Slot 0 is for other claims."""

    slots: dict[str, int]
    weights: Matrix
    levels: Matrix
    centres: Matrix

    @classmethod
    def load(cls, folder: Path) -> "ProbeWeights":
        claims = json.loads((folder / MANIFEST_FILE).read_bytes())["claims"]
        tensors = load_file(folder / PROBES_FILE)
        slots = {claim: slot for slot, claim in enumerate(claims, 1)}
        return cls(slots, tensors["weights"], tensors["levels"], tensors["centres"])

    def correct(self, verdicts: Matrix, features: Matrix, claims: Sequence[str]) -> Matrix:
        slots = np.array([self.slots.get(hash_content(claim), 0) for claim in claims])
        corrected = np.empty_like(verdicts)
        for slot in np.unique(slots):
            rows, levels = slots == slot, PROBE_BIAS_GAIN * self.levels[slot]
            unit = to_unit_length(features[rows] - self.centres[slot]).astype(np.float64)
            learned = PROBE_GAIN * unit @ self.weights[slot].T + levels[:3]
            corrected[rows] = verdicts[rows] * np.exp(levels[3]) + learned
        return corrected


class PairScorer(Scorer):
    name = "pair"

    def __init__(
        self,
        encoder: PairEncoder,
        probes: ProbeWeights | None,
        overlong: Literal["truncate", "defer"],
    ) -> None:
        self.encoder, self._probes, self._overlong = encoder, probes, overlong

    @property
    def supports(self) -> Support:
        return Support(frozenset(get_args(Kind)), any_length=False)

    def fits(self, records: Sequence[Record]) -> list[Fit]:
        table = PairTable.from_records(inline_structured(self.supports, records))
        tokenizer = self.encoder.tokenizer
        counts = tokenizer.count_tokens(table.pairs)
        return table.measure_fits(counts, tokenizer.window, self._overlong)

    def score(self, records: Sequence[Record]) -> FieldLogits:
        table = PairTable.from_records(inline_structured(self.supports, records))
        read = self.encoder.read(table.pairs)
        verdicts = read[:, :3]
        if self._probes is not None:
            verdicts = self._probes.correct(verdicts, read[:, 3:], [x.claim for x in table.pairs])
        values = _compute_verdict_columns(verdicts.astype(np.float64))
        logits = np.where(table.pair_of >= 0, values[table.pair_of, table.column_of], -np.inf)
        defer = values[table.pair_of[:, 0], VerdictColumn.DEFER]
        return wrap_logits(logits, np.where(table.can_defer, defer, -np.inf))


def _compute_verdict_columns(logits: Floats) -> Floats:
    """Return [pairs, VerdictColumn] from the logits of YES, NO and TBD."""
    yes, no, tbd = logits.T
    either = np.logaddexp([yes, no], tbd - math.log(2))
    holds, defer = log_softmax(logits)[:, 0], tbd - np.maximum(yes, no)
    return np.stack([yes, no, tbd, *either, holds, defer], axis=1)
