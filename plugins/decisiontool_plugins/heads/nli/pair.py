"""The `pair` head scores pairs of evidence and a claim as YES, NO or TBD with a cross-encoder.

It can defer when TBD is likeliest, and can train auxiliary heads on the same encoder.
"""

import hashlib
import json
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self, cast, get_args

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from decisiontool.events import Progress
from decisiontool.learning import layerwise_lr
from decisiontool.learning.encoders import precision
from decisiontool.learning.encoders.conversion import TraceableModel
from decisiontool.learning.encoders.cross_encoder import CrossEncoder, PairTokens
from decisiontool.learning.encoders.pair_model import create_pair_encoder, read_verdicts
from decisiontool.learning.encoders.settings import PairSettings
from decisiontool.learning.head import Answers, Head, ParameterGroup
from decisiontool.learning.inference import get_device
from decisiontool.learning.resources import Resources
from decisiontool.schema.channels import ChannelRows
from decisiontool_plugins.heads.nli.probes import ClaimProbes
from decisiontool_runtime.arrays import Ints, compact_table
from decisiontool_runtime.engine.caching import KEY_SEPARATOR, FeatureCache, load_or_compute
from decisiontool_runtime.heads.claim_pairs import PairTable, VerdictColumn
from decisiontool_runtime.heads.pair import MANIFEST_FILE, PROBES_FILE
from decisiontool_runtime.heads.support import Fit, Support
from decisiontool_runtime.schema import claims
from decisiontool_runtime.schema.records import Content, Kind, Record

_WEIGHTS = "weights.safetensors"
_PAIRS_PER_COMMIT = 512


@dataclass(frozen=True)
class PairInputs:
    table: PairTable
    tokens: list[PairTokens]
    """Each pair's tokens, unless the model runs on onnxruntime."""
    frozen: Tensor | None = None
    """[pairs, 3 + hidden]: each pair's verdict logits and features, if the head is frozen."""


class PairHead(Head[PairSettings, PairInputs]):
    name = "pair"
    settings_type = PairSettings

    def __init__(self, settings: PairSettings, resources: Resources) -> None:
        pinned, backbone, onnx = create_pair_encoder(settings, resources)
        super().__init__(pinned, resources)
        self._onnx = onnx
        self.encoder = CrossEncoder(
            backbone, read_verdicts(backbone), settings.max_tokens, self.precision
        )
        self._changed = set(self.encoder.new_parameter_names)
        self._labels: dict[str, tuple[str, ...]] = {}
        # The auxiliary heads: one matrix per channel, with a row per label and the bias last.
        self.sides = nn.ParameterList()
        config = self.encoder.model.config
        self.probes = ClaimProbes(config.hidden_size) if settings.frozen else None

    @property
    def supports(self) -> Support:
        return Support(frozenset(get_args(Kind)), any_length=False)

    @property
    def precision(self) -> torch.dtype:
        name = self.settings.precision
        return precision.resolve_dtype("float32" if name == "int8" else name)

    def fits(self, records: Sequence[Record]) -> list[Fit]:
        table = PairTable.from_records(records)
        tokens = _count_tokens(self.encoder.tokenize(table.pairs, mark_overflow=True))
        return table.measure_fits(tokens, self.encoder.window, self.settings.overlong)

    def adopt(self, records: Sequence[Record]) -> None:
        if self.probes is not None:
            inputs = self.prepare(records)
            assert inputs.frozen is not None
            texts = [pair.claim for pair in inputs.table.pairs]
            self.probes = self.probes.cpu().with_new_claims(texts, inputs.frozen[:, 3:])

    def prepare(self, records: Sequence[Record]) -> PairInputs:
        table = PairTable.from_records(records)
        if self._onnx is not None:
            return PairInputs(table, [], torch.from_numpy(self._onnx.read(table.pairs)))
        inputs, parts = PairInputs(table, self.encoder.tokenize(table.pairs)), []
        if self.probes is None:
            return inputs
        order = np.argsort(_count_tokens(inputs.tokens), kind="stable")
        self.encoder.to(get_device())
        for start in range(0, len(order), _PAIRS_PER_COMMIT):
            part = order[start : start + _PAIRS_PER_COMMIT]
            parts.append(self._run_cached(inputs, part, self.encoder.forward_with_features))
            self.resources.on_event(Progress("Reading pairs", start + len(part), len(order)))
        return replace(inputs, frozen=torch.cat(parts)[np.argsort(order)])

    def lengths(self, prepared: PairInputs) -> Ints | None:
        if self.probes is not None:
            return None
        by_record = prepared.table.group_by_record(_count_tokens(prepared.tokens))
        return np.array(list(map(sum, by_record)))

    def forward(self, prepared: PairInputs, records: Ints) -> Answers:
        table, fields = prepared.table, prepared.table.layout.fields(records)
        pair_of, column_of = table.pair_of[fields], table.column_of[fields]
        used, rows = compact_table(pair_of)
        values = _compute_verdict_columns(self._score_pairs(prepared, used))
        flags = (table.can_defer[fields], pair_of >= 0)
        can_defer, mask = (torch.from_numpy(x).to(values.device) for x in flags)
        defer = values[rows[:, 0], int(VerdictColumn.DEFER)].masked_fill(~can_defer, -torch.inf)
        return Answers(values[torch.from_numpy(rows), torch.from_numpy(column_of)], mask, defer)

    def _score_pairs(self, prepared: PairInputs, used: Ints) -> Tensor:
        """Return [pairs used, 3]: the logits of YES, NO and TBD."""
        if self.probes is not None and prepared.frozen is not None:
            slots = self.probes.find_slots([prepared.table.pairs[i].claim for i in used])
            inputs = (prepared.frozen[used, :3], prepared.frozen[used, 3:], slots)
            return cast(Tensor, self.probes(*(x.to(self.probes.centres.device) for x in inputs)))
        if any(parameter.requires_grad for parameter in self.encoder.parameters()):
            self.__dict__.pop("_cache", None)  # Its key is a hash of weights that are changing.
            return cast(Tensor, self.encoder([prepared.tokens[i] for i in used]))
        return self._run_cached(prepared, used, self.encoder).to(self.encoder.model.device)

    def _run_cached(
        self, prepared: PairInputs, used: Ints, run: Callable[[list[PairTokens]], Tensor]
    ) -> Tensor:
        """Apply `run` to the uncached pairs only, since each pair costs a whole forward pass."""

        def compute(missing: list[int]) -> Iterator[tuple[int, bytes]]:
            self.encoder.eval()
            rows = run([prepared.tokens[i] for i in used[missing]]).cpu().numpy()
            return zip(missing, (row.tobytes() for row in rows), strict=True)

        keys = [KEY_SEPARATOR.join(prepared.table.pairs[i]) for i in used]
        stored = sorted(load_or_compute(self._cache, keys, compute))
        return torch.from_numpy(np.stack([np.frombuffer(data, np.float32) for _, data in stored]))

    @cached_property
    def _cache(self) -> FeatureCache:
        digest = hashlib.sha256()
        for _, weights in sorted(self._changed_weights().items()):
            digest.update(weights.numpy().data)
        key = (self.name, self.settings.revision, self.encoder.window, self.precision)
        suffix = ["features"] if self.settings.frozen else []
        return self.resources.features(repr((*key, digest.hexdigest(), *suffix)))

    @property
    def channels(self) -> Mapping[str, tuple[str, ...]]:
        return self._labels

    def adopt_channel(self, rows: ChannelRows) -> None:
        """Add a row for each new label, which starts by predicting the label's base rate."""
        old = self._labels.get(rows.name, ())
        new = tuple(label for label in rows.labels if label not in old)
        targets = torch.from_numpy(rows.targets(new))
        added = torch.zeros(len(new), self.encoder.model.config.hidden_size + 1)
        added[:, -1] = ((targets.nansum(0) + 1) / ((~targets.isnan()).sum(0) + 2)).logit()
        if not old:
            self.sides.append(added[:0])
        self._labels[rows.name] = old + new
        index = list(self._labels).index(rows.name)
        self.sides[index] = nn.Parameter(torch.cat([self.sides[index].detach().cpu(), added]))

    def auxiliary(self, states: Sequence[Content]) -> Mapping[str, Tensor]:
        # Embed only the evidence, as the rows that train and validate a channel have no claim.
        pooled = self.encoder.embed_texts([claims.split_claim_state(state)[0] for state in states])
        pairs = zip(self._labels, self.sides, strict=True)
        return {name: pooled @ side[:, :-1].T + side[:, -1] for name, side in pairs}

    def parameter_groups(self) -> list[ParameterGroup]:
        sides = [ParameterGroup([side], self.settings.auxiliary_rate) for side in self.sides]
        if self.probes is not None:
            return [ParameterGroup([*self.probes.parameters()]), *sides]
        layers = layerwise_lr.group_by_depth(self.encoder.model.named_parameters())
        rate = self.settings.classifier_rate
        return [replace(g, rate=rate) if g.depth is None else g for g in layers] + sides

    def _changed_weights(self) -> dict[str, Tensor]:
        """Return the weights that may differ from the backbone's. Only these are saved."""
        named = dict(self.encoder.model.named_parameters())
        self._changed |= {name for name, weight in named.items() if weight.requires_grad}
        return {name: named[name].detach().cpu().contiguous() for name in self._changed}

    def make_traceable(self) -> TraceableModel:
        """Return the backbone with its trained weights, for an export."""
        return self.encoder.make_traceable()

    def save(self, folder: Path) -> None:
        sides = {f"auxiliary.{i}": side.detach().cpu() for i, side in enumerate(self.sides)}
        save_file(self._changed_weights() | sides, folder / _WEIGHTS)
        manifest: dict[str, Any] = {"changed": sorted(self._changed), "channels": self._labels}
        if self.probes is not None:
            manifest["claims"] = list(self.probes.slots)
            save_file(
                {k: v.cpu() for k, v in self.probes.state_dict().items()}, folder / PROBES_FILE
            )
        (folder / MANIFEST_FILE).write_text(json.dumps(manifest), encoding="utf-8")

    @classmethod
    def load(cls, settings: PairSettings, folder: Path, resources: Resources) -> Self:
        head = cls(settings, resources)
        manifest = json.loads((folder / MANIFEST_FILE).read_text(encoding="utf-8"))
        weights, named = load_file(folder / _WEIGHTS), dict(head.encoder.model.named_parameters())
        head._changed |= set(manifest["changed"])
        for name in head._changed:
            named[name].data.copy_(weights[name])
        for index, (name, labels) in enumerate(manifest["channels"].items()):
            head._labels[name] = tuple(labels)
            head.sides.append(weights[f"auxiliary.{index}"])
        if head.probes is not None:
            head.probes = ClaimProbes(head.probes.centres.shape[1], manifest["claims"])
            head.probes.load_state_dict(load_file(folder / PROBES_FILE))
        return head


def _count_tokens(pairs: Sequence[PairTokens]) -> list[int]:
    return [len(tokens["input_ids"]) for tokens in pairs]


def _compute_verdict_columns(logits: Tensor) -> Tensor:
    """Return [pairs, VerdictColumn] from the logits of YES, NO and TBD."""
    yes, no, tbd = logits.unbind(dim=1)
    half, holds = tbd - math.log(2), logits.log_softmax(dim=1)[:, 0]
    columns = [yes, no, tbd, yes.logaddexp(half), no.logaddexp(half), holds, tbd - yes.maximum(no)]
    return torch.stack(columns, dim=1)
