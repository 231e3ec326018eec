"""The `candidate` head: options as queries that attend to one frozen memory of the state.

    logit = scale * cos(state, option) + scorer(option, state)

The first term is the backbone's own similarity, as the untrained `encoder` head has it. The second
starts at zero, so step 0 is that reference. A state is read once, however much is asked of it.
"""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self, get_args

import numpy as np
import torch
from pydantic import Field as Key
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from decisiontool.data.media_files import resolve_media_path
from decisiontool.dotted_keys import flatten_keys
from decisiontool.errors import InputError, ModelError
from decisiontool.learning.head import Answers, Fit, Head, ParameterGroup, Resources, Support
from decisiontool.learning.inference import batch_by_length
from decisiontool.learning.rows import Layout
from decisiontool.schema import media
from decisiontool.schema.records import Kind, Record
from decisiontool.stats.scores import Ints
from decisiontool_plugins.heads import precision
from decisiontool_plugins.heads.cross_attention import queries
from decisiontool_plugins.heads.cross_attention.media_encoders import (
    MediaEncoder,
    MediaEncoderSettings,
)
from decisiontool_plugins.heads.cross_attention.queries import OptionQueries
from decisiontool_plugins.heads.cross_attention.scorer import CandidateScorer
from decisiontool_plugins.heads.cross_attention.token_features import (
    TextFeatureEncoder,
    TokenFeatures,
)
from decisiontool_plugins.heads.embeddings.embedder import (
    Embedder,
    EmbeddingSettings,
    resolve_backbone,
)
from decisiontool_plugins.heads.precision import Precision

_WEIGHTS, _FEATURES = "weights.safetensors", "features.json"
_STATES_FOR_MOMENTS = 1000

# In a batch's budget: the backbone has read the tokens already, so each costs little here.
_TOKENS_PER_UNIT = 8


class CandidateSettings(EmbeddingSettings):
    depth: int | None = Key(default=None, ge=0)
    """The backbone's layer whose token features are kept. By default, the last."""
    precision: Precision = "float32"
    """What all its frozen encoders compute in."""
    window: int | None = Key(default=None, ge=8)
    """The tokens that the backbone reads at once. By default, its `max_seq_length`, or else 256."""
    max_tokens: int = Key(default=4096, ge=8)
    """The longest state that is answered."""
    training_tokens: int = Key(default=2048, ge=8)
    """The longest that is trained on."""
    scale: float = Key(default=25.0, gt=0)
    """The starting multiple of the cosine."""
    label_cosine: float = 0.2
    """Untrained, an independent label applies above this cosine."""
    width: int = Key(default=128, ge=8, multiple_of=8)
    """That of its own network."""
    dropout: float = Key(default=0.0, ge=0, lt=1)
    """Dropout in that network."""
    noise: float = Key(default=0.5, ge=0)
    """The length of the Gaussian noise that training adds to a state's unit vector."""
    attention_rate: float = Key(default=0.15, ge=0)
    """That network learns at this multiple of `learning_rate`."""
    images: MediaEncoderSettings | None = None
    """With [this table](#headimages-headaudio-headvideos), it reads images."""
    audio: MediaEncoderSettings | None = None
    """The same for audio."""
    videos: MediaEncoderSettings | None = None
    """The same for video."""


@dataclass(frozen=True)
class CandidateInputs:
    layout: Layout
    states: list[list[tuple[str, TokenFeatures]]]
    """For each record: its text, if it has any, and then its files."""
    queries: OptionQueries


class CandidateHead(Head[CandidateSettings, CandidateInputs]):
    name = "candidate"
    settings_type = CandidateSettings
    has_reference = True

    def __init__(self, settings: CandidateSettings, resources: Resources) -> None:
        settings, found, modules = resolve_backbone(settings, resources.on_event)
        config, dtype = found.config, precision.resolve_dtype(settings.precision)
        layers = int(config.get("num_hidden_layers") or config.get("n_layers") or 0)
        if (depth := layers if settings.depth is None else settings.depth) > layers:
            raise InputError(f"head.depth is {depth}, but {found.name} has {layers} layers.")
        given = {medium: getattr(settings, medium) for medium in media.MEDIA_KEYS}
        senses = {m: MediaEncoder(m, own, dtype, resources) for m, own in given.items() if own}
        pinned: dict[str, Any] = {medium: sense.settings for medium, sense in senses.items()}
        pinned |= {"depth": depth, "precision": str(dtype).removeprefix("torch.")}
        super().__init__(settings.model_copy(update=pinned), resources)
        self.embedder = Embedder.from_settings(
            settings,
            found,
            modules,
            window=settings.window,
            chunked=True,
            prefix_every_chunk=settings.prefix_every_chunk,
        ).with_hidden_size()
        self.text, self.senses = (
            TextFeatureEncoder(self.embedder, depth, settings.max_tokens, dtype),
            senses,
        )
        sizes = {"text": self.embedder.size} | {m: sense.size for m, sense in senses.items()}
        self.scorer = CandidateScorer(sizes, settings.width, settings.dropout, settings.noise)
        self.log_scale = nn.Parameter(torch.tensor(math.log(settings.scale)))

    @property
    def supports(self) -> Support:
        kinds, budget = frozenset(get_args(Kind)), self.settings.training_tokens
        return Support(kinds, frozenset(self.senses), any_length=False, training_tokens=budget)

    def check(self, records: Sequence[Record]) -> None:
        queries.check_limits(self.embedder, records)
        self._files(records)

    def fits(self, records: Sequence[Record]) -> list[Fit]:
        most = self.settings.max_tokens
        texts = [media.extract_text(record.state) for record in records]
        pairs = zip(texts, self.embedder.split_into_chunks(texts), strict=True)
        counts = (sum(map(len, chunks)) if text else 0 for text, chunks in pairs)
        return [Fit(min(count, most + 1), "deferred" if count > most else None) for count in counts]

    def _files(self, records: Sequence[Record]) -> list[list[tuple[str, TokenFeatures]]]:
        listed, owners = [], {medium: dict[Path, str]() for medium in self.senses}
        for record in records:
            try:
                files = media.list_media_files(record.state)
                listed.append(
                    [(m, resolve_media_path(f, Path(), self.resources.media)) for m, f in files]
                )
            except ValueError as error:
                raise InputError(f"Record {record.id!r}: {error}.") from None
            for medium, path in listed[-1]:
                owners[medium].setdefault(path, record.id)
        found = {m: self.senses[m].encode(own) for m, own in owners.items() if own}
        return [[(medium, found[medium][path]) for medium, path in own] for own in listed]

    def _states(self, records: Sequence[Record]) -> list[list[tuple[str, TokenFeatures]]]:
        texts = [media.extract_text(record.state) for record in records]
        distinct = list(filter(None, dict.fromkeys(texts)))
        found = dict(zip(distinct, self.text.encode(distinct, self.resources), strict=True))
        pairs = zip(texts, self._files(records), strict=True)
        return [[("text", found[text]), *files] if text else files for text, files in pairs]

    def adopt(self, records: Sequence[Record]) -> None:
        some = np.random.default_rng(0).permutation(len(records))[:_STATES_FOR_MOMENTS]
        parts = [part for state in self._states([records[i] for i in some]) for part in state]
        for name in self.scorer.inlets:
            self.scorer.get_projection(name).standardise([f for kind, f in parts if kind == name])

    def prepare(self, records: Sequence[Record]) -> CandidateInputs:
        asked = OptionQueries.from_records(self.embedder, records, self.resources)
        return CandidateInputs(Layout(records), self._states(records), asked)

    def features(self, records: Sequence[Record]) -> Tensor | None:
        states = self._states(records)
        if len({tuple(kind for kind, _ in state) for state in states}) > 1 or not states[0]:
            return None
        unit = nn.functional.normalize
        return unit(
            torch.stack([torch.cat([unit(f.summary, dim=0) for _, f in s]) for s in states])
        )

    def lengths(self, prepared: CandidateInputs) -> Ints:
        tokens = np.array([sum(len(f.tokens) for _, f in state) for state in prepared.states])
        sizes = (prepared.queries.menus >= 0).sum(axis=1)[prepared.queries.menu_of]
        options: Ints = np.add.reduceat(sizes, prepared.layout.starts)
        return np.asarray((tokens + options) // _TOKENS_PER_UNIT + 1)

    def forward(self, prepared: CandidateInputs, records: Ints) -> Answers:
        where, asked = self.log_scale.device, prepared.queries
        # Each distinct field of the batch is computed once, and so is each distinct query.
        menus, menu_of = np.unique(
            asked.menu_of[prepared.layout.fields(records)], return_inverse=True
        )
        offered = asked.menus[menus][:, : (asked.menus[menus] >= 0).sum(axis=1).max()]
        used, places = np.unique(
            np.where(offered < 0, offered[:, :1], offered), return_inverse=True
        )
        rows, has, menu = (
            torch.from_numpy(each).to(where)
            for each in (places.reshape(offered.shape), offered >= 0, menu_of)
        )
        encoded = nn.functional.embedding(rows, self._encoded(asked, used))
        by_menu, mask = self.scorer.add_field_context(encoded, has).flatten(0, 1), has[menu]

        # Then the candidates are laid end to end, record by record.
        slots = (menu[:, None] * has.shape[1] + torch.arange(has.shape[1], device=where))[mask]
        counts = prepared.layout.counts[records]
        sizes = np.add.reduceat((offered >= 0).sum(axis=1)[menu_of], counts.cumsum() - counts)
        states, padded = (
            [prepared.states[i] for i in records],
            pad_sequence(list(slots.split(sizes.tolist())), batch_first=True, padding_value=-1),
        )
        real, padded = padded >= 0, padded.clamp(min=0)
        similar = self._similarity(asked, used, states).gather(1, rows.flatten()[padded])
        learned = self.scorer(nn.functional.embedding(padded, by_menu), states)
        scores = (self.log_scale.exp() * similar + learned)[real]
        return Answers(scores.new_zeros(mask.shape).masked_scatter(mask, scores), mask)

    def _encoded(self, asked: OptionQueries, used: Ints) -> Tensor:
        where, lengths = self.log_scale.device, np.array([len(asked.tokens[i]) for i in used])
        batches, parts = batch_by_length(lengths, queries.MAX_PADDED_TOKENS // 16), []
        for batch in batches:
            ids = pad_sequence([asked.tokens[i] for i in used[batch]], batch_first=True)
            mask = torch.arange(ids.shape[1]) < torch.from_numpy(lengths[batch])[:, None]
            given = (
                asked.token_embeddings[ids.to(asked.token_embeddings.device)],
                mask,
                asked.sentence_embeddings[used[batch]],
            )
            parts.append(self.scorer.encode_queries(*(each.to(where) for each in given)))
        return torch.cat(parts)[np.argsort(np.concatenate(batches))]

    def _similarity(
        self,
        asked: OptionQueries,
        used: Ints,
        states: Sequence[Sequence[tuple[str, TokenFeatures]]],
    ) -> Tensor:
        """[records, queries used]. A state with no words resembles no option more than another."""
        nothing = torch.zeros(self.embedder.size)
        texts = torch.stack(
            [s[0][1].summary if s and s[0][0] == "text" else nothing for s in states]
        )
        level = self.settings.label_cosine * texts.any(dim=1, keepdim=True)
        return level.where(asked.blank[used], texts @ asked.sentence_embeddings[used].T).to(
            self.log_scale.device
        )

    def parameter_groups(self) -> list[ParameterGroup]:
        named = dict(self.named_parameters())
        quick = [name for name in named if name == "log_scale" or ".read." in name]
        rest = [each for name, each in named.items() if name not in quick]
        return [
            ParameterGroup([named[name] for name in quick]),
            ParameterGroup(rest, self.settings.attention_rate),
        ]

    @property
    def _features(self) -> dict[str, Any]:
        """Every setting that the frozen features depend on."""
        keys = {"backbone", "revision", "pooling", "prefix", "depth", "precision", "window"}
        keys |= {"sentence_transformers", "prefix_every_chunk"}
        return dict(flatten_keys(self.settings.model_dump(include=keys | set(media.MEDIA_KEYS))))

    def save(self, folder: Path) -> None:
        save_file({k: v.detach().cpu() for k, v in self.state_dict().items()}, folder / _WEIGHTS)
        (folder / _FEATURES).write_text(json.dumps(self._features, indent=2), encoding="utf-8")

    @classmethod
    def load(cls, settings: CandidateSettings, folder: Path, resources: Resources) -> Self:
        head = cls(settings, resources)
        trained = {**settings.legacy_defaults, **json.loads((folder / _FEATURES).read_bytes())}
        now = head._features
        for key in trained | now:
            if trained.get(key) != now.get(key):
                raise ModelError(
                    f"The head in {folder} was trained with {key} = {trained.get(key)!r}, and "
                    f"can't answer with {now.get(key)!r}. Restore its head.json, or train again."
                )
        head.load_state_dict(load_file(folder / _WEIGHTS))
        return head
