"""The `pair` head scores pairs of evidence and a claim as YES, NO or TBD with a cross-encoder.

It can defer when TBD is likeliest, and can train auxiliary heads on the same encoder.
"""

import hashlib
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, Self, cast, get_args

import numpy as np
import torch
from pydantic import Field as Key
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from decisiontool.events import Progress
from decisiontool.learning import layerwise_lr
from decisiontool.learning.head import Answers, Head, ParameterGroup
from decisiontool.learning.inference import get_device
from decisiontool.learning.resources import Resources
from decisiontool.schema.channels import ChannelRows
from decisiontool_plugins.heads import precision
from decisiontool_plugins.heads.caching import load_or_compute
from decisiontool_plugins.heads.nli import claim_pairs
from decisiontool_plugins.heads.nli.claim_pairs import ClaimPair, VerdictColumn
from decisiontool_plugins.heads.nli.cross_encoder import CrossEncoder, PairTokens
from decisiontool_plugins.heads.nli.probes import ClaimProbes
from decisiontool_plugins.heads.precision import Precision
from decisiontool_plugins.heads.pretrained import PretrainedSettings, pin_backbone
from decisiontool_runtime.arrays import Ints, compact_table, deduplicate_rows
from decisiontool_runtime.heads.support import Fit, Support
from decisiontool_runtime.schema import claims
from decisiontool_runtime.schema.layout import Layout
from decisiontool_runtime.schema.records import Content, Kind, Record
from decisiontool_store.feature_cache import KEY_SEPARATOR, FeatureCache

_WEIGHTS, _PROBES, _MANIFEST = "weights.safetensors", "probes.safetensors", "pair.json"
_PAIRS_PER_COMMIT = 512


class PairSettings(PretrainedSettings):
    backbone: str
    """A model on the Hub, or a folder. One that classifies into entailment, contradiction and
    neutral keeps its classifier, and a plain encoder gets a new one."""
    max_tokens: int = Key(default=256, ge=8)
    """The window for the evidence and the claim together, in tokens."""
    overlong: Literal["truncate", "defer"] = "truncate"
    """What to do with a pair that exceeds the window: truncate its longer text, or defer."""
    precision: Precision = "auto"
    """The type that the model computes in. `auto` is bfloat16 on CUDA (float16 if the GPU lacks
    bfloat16), and float32 elsewhere."""
    frozen: bool = False
    """Whether to freeze the model, cache each pair's features, and learn only a linear correction
    for each claim. Claims with fewer than ten training pairs share one correction."""
    classifier_rate: float = Key(default=1.0, ge=0)
    """The classifier learns at this multiple of `learning_rate`."""
    auxiliary_rate: float = Key(default=30.0, ge=0)
    """The auxiliary heads, which aren't pretrained, learn at this multiple of `learning_rate`."""


@dataclass(frozen=True)
class PairInputs:
    layout: Layout
    pairs: list[ClaimPair]
    tokens: list[PairTokens]
    pair_of: Ints
    """[fields, K]: each option's index in `pairs`, padded with -1."""
    column_of: Ints
    """[fields, K]: the `VerdictColumn` that holds each option's logit."""
    frozen: Tensor | None = None
    """[pairs, 3 + hidden]: each pair's verdict logits and features, if the head is frozen."""


class PairHead(Head[PairSettings, PairInputs]):
    name = "pair"
    settings_type = PairSettings

    def __init__(self, settings: PairSettings, resources: Resources) -> None:
        pinned, backbone = pin_backbone(settings, resources.on_event)
        super().__init__(pinned, resources)
        self.encoder = CrossEncoder(backbone, settings.max_tokens, self.precision)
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
        return precision.resolve_dtype(self.settings.precision)

    def fits(self, records: Sequence[Record]) -> list[Fit]:
        inputs, window = self._build_pairs(records, mark_overflow=True), self.encoder.window
        overlong: Literal["truncated", "deferred"]
        overlong = "deferred" if self.settings.overlong == "defer" else "truncated"
        return [
            Fit(sum(min(n, window) for n in counts), overlong if max(counts) > window else None)
            for counts in _count_tokens(inputs)
        ]

    def adopt(self, records: Sequence[Record]) -> None:
        if self.probes is not None:
            inputs = self.prepare(records)
            assert inputs.frozen is not None
            texts = [pair.claim for pair in inputs.pairs]
            self.probes = self.probes.cpu().with_new_claims(texts, inputs.frozen[:, 3:])

    def prepare(self, records: Sequence[Record]) -> PairInputs:
        inputs, parts = self._build_pairs(records, mark_overflow=False), []
        if self.probes is None:
            return inputs
        order = np.argsort([len(tokens["input_ids"]) for tokens in inputs.tokens], kind="stable")
        self.encoder.to(get_device())
        for start in range(0, len(order), _PAIRS_PER_COMMIT):
            part = order[start : start + _PAIRS_PER_COMMIT]
            parts.append(self._run_cached(inputs, part, self.encoder.forward_with_features))
            self.resources.on_event(Progress("Reading pairs", start + len(part), len(order)))
        return replace(inputs, frozen=torch.cat(parts)[np.argsort(order)])

    def _build_pairs(self, records: Sequence[Record], *, mark_overflow: bool) -> PairInputs:
        fields = [claim_pairs.build_field_pairs(r.state, f) for r in records for f in r.fields]
        pairs, pair_of = deduplicate_rows([[pair for pair, _ in options] for options in fields])
        column_of = np.zeros_like(pair_of)
        column_of[pair_of >= 0] = [column for options in fields for _, column in options]
        tokens = self.encoder.tokenize(pairs, mark_overflow=mark_overflow)
        return PairInputs(Layout(records), pairs, tokens, pair_of, column_of)

    def lengths(self, prepared: PairInputs) -> Ints | None:
        return None if self.probes else np.array(list(map(sum, _count_tokens(prepared))))

    def forward(self, prepared: PairInputs, records: Ints) -> Answers:
        fields = prepared.layout.fields(records)
        pair_of, column_of = prepared.pair_of[fields], prepared.column_of[fields]
        used, rows = compact_table(pair_of)
        values = claim_pairs.compute_verdict_columns(self._score_pairs(prepared, used))
        # Only a yes-or-no field defers on TBD. A three-way field offers TBD as an option.
        two_way = np.isin(column_of[:, 0], (VerdictColumn.EITHER_YES, VerdictColumn.EITHER_NO))
        can_defer, mask = (torch.from_numpy(x).to(values.device) for x in (two_way, pair_of >= 0))
        defer = values[rows[:, 0], int(VerdictColumn.DEFER)].masked_fill(~can_defer, -torch.inf)
        return Answers(values[torch.from_numpy(rows), torch.from_numpy(column_of)], mask, defer)

    def _score_pairs(self, prepared: PairInputs, used: Ints) -> Tensor:
        """Return [pairs used, 3]: the logits of YES, NO and TBD."""
        if self.probes is not None and prepared.frozen is not None:
            slots = self.probes.find_slots([prepared.pairs[i].claim for i in used])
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

        keys = [KEY_SEPARATOR.join(prepared.pairs[i]) for i in used]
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

    def save(self, folder: Path) -> None:
        sides = {f"auxiliary.{i}": side.detach().cpu() for i, side in enumerate(self.sides)}
        save_file(self._changed_weights() | sides, folder / _WEIGHTS)
        manifest: dict[str, Any] = {"changed": sorted(self._changed), "channels": self._labels}
        if self.probes is not None:
            manifest["claims"] = list(self.probes.slots)
            save_file({k: v.cpu() for k, v in self.probes.state_dict().items()}, folder / _PROBES)
        (folder / _MANIFEST).write_text(json.dumps(manifest), encoding="utf-8")

    @classmethod
    def load(cls, settings: PairSettings, folder: Path, resources: Resources) -> Self:
        head = cls(settings, resources)
        manifest = json.loads((folder / _MANIFEST).read_text(encoding="utf-8"))
        weights, named = load_file(folder / _WEIGHTS), dict(head.encoder.model.named_parameters())
        head._changed |= set(manifest["changed"])
        for name in head._changed:
            named[name].data.copy_(weights[name])
        for index, (name, labels) in enumerate(manifest["channels"].items()):
            head._labels[name] = tuple(labels)
            head.sides.append(weights[f"auxiliary.{index}"])
        if head.probes is not None:
            head.probes = ClaimProbes(head.probes.centres.shape[1], manifest["claims"])
            head.probes.load_state_dict(load_file(folder / _PROBES))
        return head


def _count_tokens(inputs: PairInputs) -> list[list[int]]:
    """Return, for each record, the token count of each of its distinct pairs."""
    return [
        [len(inputs.tokens[i]["input_ids"]) for i in np.unique(pair_of) if i >= 0]
        for pair_of in np.split(inputs.pair_of, inputs.layout.starts[1:])
    ]
