"""The `pair` head: a cross-encoder with a learned TBD, and auxiliary heads on the same encoder."""

import hashlib
import json
from collections.abc import Callable, Mapping, Sequence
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
from decisiontool.learning import backbones, layerwise_lr
from decisiontool.learning.head import Answers, Fit, Head, ParameterGroup, Resources, Support
from decisiontool.learning.inference import get_device
from decisiontool.learning.rows import Layout
from decisiontool.profiles import Settings
from decisiontool.schema import claims
from decisiontool.schema.channels import ChannelRows
from decisiontool.schema.records import Content, Kind, Record
from decisiontool.stats.scores import Ints
from decisiontool_plugins.heads import precision
from decisiontool_plugins.heads.nli import claim_pairs
from decisiontool_plugins.heads.nli.claim_pairs import ClaimPair, VerdictColumn
from decisiontool_plugins.heads.nli.cross_encoder import CrossEncoder, PairTokens
from decisiontool_plugins.heads.nli.probes import ClaimProbes
from decisiontool_plugins.heads.precision import Precision
from decisiontool_store.feature_cache import KEY_SEPARATOR, FeatureCache

_WEIGHTS, _PROBES, _ABOUT = "weights.safetensors", "probes.safetensors", "pair.json"
_PAIRS_PER_COMMIT = 512


class PairSettings(Settings):
    backbone: str
    """A model on the Hub, or a folder. One that classifies into entailment, contradiction and
    neutral keeps its classifier, and a plain encoder gets a new one."""
    revision: str | None = None
    """A Hub commit or branch. A saved head pins the one that it was made with."""
    max_tokens: int = Key(default=256, ge=8)
    """The window for the evidence and the claim together."""
    overlong: Literal["truncate", "defer"] = "truncate"
    """Cut the longer of the two, or defer."""
    precision: Precision = "auto"
    """As for the letter head."""
    frozen: bool = False
    """Cache each pair's features, and learn only a linear correction for each claim. Claims met
    under ten times share one."""
    classifier_rate: float = Key(default=1.0, ge=0)
    """The classifier learns at this multiple of `learning_rate`."""
    auxiliary_rate: float = Key(default=30.0, ge=0)
    """The same for the auxiliary heads, which start from nothing."""


@dataclass(frozen=True)
class PairInputs:
    layout: Layout
    pairs: list[ClaimPair]
    tokens: list[PairTokens]
    pair_of: Ints
    """[fields, K]: places in `pairs`, padded with -1."""
    reading_of: Ints
    frozen: Tensor | None = None
    """For a frozen head, each pair's verdicts and features."""


class PairHead(Head[PairSettings, PairInputs]):
    name = "pair"
    settings_type = PairSettings

    def __init__(self, settings: PairSettings, resources: Resources) -> None:
        found = backbones.find_backbone(settings.backbone, settings.revision, resources.on_event)
        pinned = settings.model_copy(update={"backbone": found.name, "revision": found.revision})
        super().__init__(pinned, resources)
        self.encoder = CrossEncoder(found, settings.max_tokens, self.precision)
        self._changed = set(self.encoder.new_parameter_names)
        self._labels: dict[str, tuple[str, ...]] = {}
        # For each channel, a row for each label, with its bias last.
        self.sides = nn.ParameterList()
        self.probes = (
            ClaimProbes(self.encoder.model.config.hidden_size) if settings.frozen else None
        )

    @property
    def supports(self) -> Support:
        return Support(frozenset(get_args(Kind)), any_length=False)

    @property
    def precision(self) -> torch.dtype:
        return precision.resolve_dtype(self.settings.precision)

    def fits(self, records: Sequence[Record]) -> list[Fit]:
        paired, window = self._paired(records, whole=True), self.encoder.window
        way: Literal["truncated", "deferred"]
        way = "deferred" if self.settings.overlong == "defer" else "truncated"
        return [
            Fit(sum(min(n, window) for n in counts), way if max(counts) > window else None)
            for counts in _token_counts(paired)
        ]

    def adopt(self, records: Sequence[Record]) -> None:
        if self.probes is not None:
            paired = self.prepare(records)
            assert paired.frozen is not None
            claimed = [pair.claim for pair in paired.pairs]
            self.probes = self.probes.cpu().with_new_claims(claimed, paired.frozen[:, 3:])

    def prepare(self, records: Sequence[Record]) -> PairInputs:
        paired, parts = self._paired(records, whole=False), []
        if self.probes is None:
            return paired
        order = np.argsort([len(tokens["input_ids"]) for tokens in paired.tokens], kind="stable")
        self.encoder.to(get_device())
        for start in range(0, len(order), _PAIRS_PER_COMMIT):
            some = order[start : start + _PAIRS_PER_COMMIT]
            parts.append(self._remembered(paired, some, self.encoder.forward_with_features).cpu())
            self.resources.on_event(Progress("Reading pairs", start + len(some), len(order)))
        return replace(paired, frozen=torch.cat(parts)[np.argsort(order)])

    def _paired(self, records: Sequence[Record], whole: bool) -> PairInputs:
        fields = [
            claim_pairs.build_field_pairs(r.state, field) for r in records for field in r.fields
        ]
        places: dict[ClaimPair, int] = {}
        pair_of = np.full((len(fields), max(map(len, fields))), -1)
        reading_of = np.zeros_like(pair_of)
        for row, options in enumerate(fields):
            for k, (pair, reading) in enumerate(options):
                pair_of[row, k], reading_of[row, k] = places.setdefault(pair, len(places)), reading
        tokens = self.encoder.tokenize(list(places), whole=whole)
        return PairInputs(Layout(records), list(places), tokens, pair_of, reading_of)

    def lengths(self, prepared: PairInputs) -> Ints | None:
        return None if self.probes else np.array(list(map(sum, _token_counts(prepared))))

    def forward(self, prepared: PairInputs, records: Ints) -> Answers:
        fields = prepared.layout.fields(records)
        pair_of, reading_of = prepared.pair_of[fields], prepared.reading_of[fields]
        mask = pair_of >= 0
        used, rows = np.unique(np.where(mask, pair_of, pair_of[:, :1]), return_inverse=True)
        values, rows = (
            claim_pairs.compute_verdict_columns(self._verdicts(prepared, used)),
            rows.reshape(mask.shape),
        )
        two_way = np.isin(reading_of[:, 0], (VerdictColumn.EITHER_YES, VerdictColumn.EITHER_NO))
        has_tbd, offered = (torch.from_numpy(each).to(values.device) for each in (two_way, mask))
        defer = values[rows[:, 0], int(VerdictColumn.DEFER)].masked_fill(~has_tbd, -torch.inf)
        return Answers(values[torch.from_numpy(rows), torch.from_numpy(reading_of)], offered, defer)

    def _verdicts(self, prepared: PairInputs, used: Ints) -> Tensor:
        if self.probes is not None and prepared.frozen is not None:
            slots = self.probes.find_slots([prepared.pairs[i].claim for i in used])
            given = (prepared.frozen[used, :3], prepared.frozen[used, 3:], slots)
            return cast(Tensor, self.probes(*(x.to(self.probes.centres.device) for x in given)))
        if any(parameter.requires_grad for parameter in self.encoder.parameters()):
            self.__dict__.pop("_cache", None)
            return cast(Tensor, self.encoder([prepared.tokens[i] for i in used]))
        return self._remembered(prepared, used, self.encoder)

    def _remembered(
        self, prepared: PairInputs, used: Ints, compute: Callable[[list[PairTokens]], Tensor]
    ) -> Tensor:
        """An encoder that isn't being trained remembers its answers: each costs a whole pass."""
        keys = [KEY_SEPARATOR.join(prepared.pairs[i]) for i in used]
        known = dict(self._cache.get(keys))
        if missing := [place for place in range(len(keys)) if place not in known]:
            self.encoder.eval()
            found = compute([prepared.tokens[used[place]] for place in missing])
            new = {p: row.tobytes() for p, row in zip(missing, found.cpu().numpy(), strict=True)}
            self._cache.put({keys[place]: value for place, value in new.items()})
            known |= new
        table = np.stack([np.frombuffer(known[place], np.float32) for place in range(len(keys))])
        return torch.from_numpy(table).to(self.encoder.model.device)

    @cached_property
    def _cache(self) -> FeatureCache:
        digest = hashlib.sha256()
        for _, weights in sorted(self._own().items()):
            digest.update(weights.numpy().data)
        identity = (self.name, self.settings.revision, self.encoder.window, self.precision)
        features = ["features"] * self.settings.frozen
        return self.resources.features(repr((*identity, digest.hexdigest(), *features)))

    @property
    def channels(self) -> Mapping[str, tuple[str, ...]]:
        return self._labels

    def adopt_channel(self, rows: ChannelRows) -> None:
        """A new label starts at its base rate, whatever the text."""
        old = self._labels.get(rows.name, ())
        new = tuple(label for label in rows.labels if label not in old)
        targets = torch.from_numpy(rows.targets(new))
        added = torch.zeros(len(new), self.encoder.model.config.hidden_size + 1)
        added[:, -1] = ((targets.nansum(0) + 1) / ((~targets.isnan()).sum(0) + 2)).logit()
        if not old:
            self.sides.append(added[:0])
        self._labels[rows.name] = old + new
        place = list(self._labels).index(rows.name)
        self.sides[place] = nn.Parameter(torch.cat([self.sides[place].detach().cpu(), added]))

    def auxiliary(self, states: Sequence[Content]) -> Mapping[str, Tensor]:
        # The evidence alone, as in the rows that train and validate a channel.
        pooled = self.encoder.embed_texts([claims.split_claim_state(state)[0] for state in states])
        pairs = zip(self._labels, self.sides, strict=True)
        return {name: pooled @ side[:, :-1].T + side[:, -1] for name, side in pairs}

    def parameter_groups(self) -> list[ParameterGroup]:
        rate = self.settings.classifier_rate
        groups = [
            ParameterGroup(group.parameters, rate) if group.depth is None else group
            for group in layerwise_lr.group_by_depth(self.encoder.model.named_parameters())
        ]
        sides = [ParameterGroup([side], self.settings.auxiliary_rate) for side in self.sides]
        return (
            groups if self.probes is None else [ParameterGroup([*self.probes.parameters()])]
        ) + sides

    def _own(self) -> dict[str, Tensor]:
        """The weights that may differ from the backbone's. Only those are saved."""
        named = dict(self.encoder.model.named_parameters())
        self._changed |= {name for name, each in named.items() if each.requires_grad}
        return {name: named[name].detach().cpu().contiguous() for name in self._changed}

    def save(self, folder: Path) -> None:
        sides = {f"auxiliary.{i}": side.detach().cpu() for i, side in enumerate(self.sides)}
        save_file(self._own() | sides, folder / _WEIGHTS)
        about: dict[str, Any] = {"changed": sorted(self._changed), "channels": self._labels}
        if self.probes is not None:
            about["claims"] = list(self.probes.slots)
            save_file({k: v.cpu() for k, v in self.probes.state_dict().items()}, folder / _PROBES)
        (folder / _ABOUT).write_text(json.dumps(about), encoding="utf-8")

    @classmethod
    def load(cls, settings: PairSettings, folder: Path, resources: Resources) -> Self:
        head = cls(settings, resources)
        about = json.loads((folder / _ABOUT).read_text(encoding="utf-8"))
        weights, named = load_file(folder / _WEIGHTS), dict(head.encoder.model.named_parameters())
        head._changed |= set(about["changed"])
        for name in head._changed:
            named[name].data.copy_(weights[name])
        for place, (name, labels) in enumerate(about["channels"].items()):
            head._labels[name] = tuple(labels)
            head.sides.append(weights[f"auxiliary.{place}"])
        if head.probes is not None:
            head.probes = ClaimProbes(head.probes.centres.shape[1], about["claims"])
            head.probes.load_state_dict(load_file(folder / _PROBES))
        return head


def _token_counts(paired: PairInputs) -> list[list[int]]:
    """For each record, those of its distinct pairs."""
    of_records = np.split(paired.pair_of, paired.layout.starts[1:])
    return [
        [len(paired.tokens[i]["input_ids"]) for i in np.unique(places) if i >= 0]
        for places in of_records
    ]
