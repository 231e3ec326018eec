"""The `candidate` head treats each option as a query that attends to the state's frozen features.

    logit = scale * cos(state, option) + scorer(option, state)

The first term is the backbone's own similarity, which the untrained `encoder` head also gives. The
second term starts at zero, so an untrained head equals that reference. The backbone reads a state
once, however many questions are asked.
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
from torch.nn.functional import embedding, normalize
from torch.nn.utils.rnn import pad_sequence

from decisiontool.data.media_files import resolve_media_path
from decisiontool.dotted_keys import flatten_keys
from decisiontool.errors import InputError, ModelError
from decisiontool.learning.encoders import precision
from decisiontool.learning.encoders.batching import map_batches, padding_mask
from decisiontool.learning.encoders.embedder import create_embedder
from decisiontool.learning.encoders.settings import EmbeddingSettings, Precision
from decisiontool.learning.head import Answers, Head, ParameterGroup
from decisiontool.learning.resources import Resources
from decisiontool_plugins.heads.cross_attention import queries
from decisiontool_plugins.heads.cross_attention.media_encoders import (
    MediaEncoder,
    MediaEncoderSettings,
)
from decisiontool_plugins.heads.cross_attention.queries import OptionQueries
from decisiontool_plugins.heads.cross_attention.scorer import CandidateScorer
from decisiontool_plugins.heads.cross_attention.token_features import (
    StateFeatures,
    TextFeatureEncoder,
)
from decisiontool_runtime.arrays import Ints, compact_table
from decisiontool_runtime.heads.support import Fit, Support
from decisiontool_runtime.schema import media
from decisiontool_runtime.schema.layout import Layout
from decisiontool_runtime.schema.records import Kind, Record

_WEIGHTS, _FEATURES = "weights.safetensors", "features.json"
_STATES_FOR_MOMENTS = 1000

# This many tokens count as one in a batch's budget, because the backbone has already read them.
_TOKENS_PER_UNIT = 8


class CandidateSettings(EmbeddingSettings):
    depth: int | None = Key(default=None, ge=0)
    """The backbone's layer whose token features are kept. The default is the last layer."""
    precision: Precision = "float32"
    """The type that the head's frozen encoders compute in."""
    window: int | None = Key(default=None, ge=8)
    """The number of tokens that the backbone reads at once. The default is its `max_seq_length`,
    or else 256."""
    max_tokens: int = Key(default=4096, ge=8)
    """The longest state that is answered, in tokens. A longer state is deferred."""
    training_tokens: int = Key(default=2048, ge=8)
    """The longest state that is trained on, in tokens."""
    scale: float = Key(default=25.0, gt=0)
    """The initial value of the factor that turns a cosine into a logit."""
    label_cosine: float = 0.2
    """An untrained head applies an independent label when the cosine is above this value."""
    width: int = Key(default=128, ge=8, multiple_of=8)
    """The hidden size of the head's attention network."""
    dropout: float = Key(default=0.0, ge=0, lt=1)
    """The dropout rate in the attention network."""
    noise: float = Key(default=0.5, ge=0)
    """The length of the Gaussian noise that training adds to a state's unit vector."""
    attention_rate: float = Key(default=0.15, ge=0)
    """The attention network learns at this multiple of `learning_rate`."""
    images: MediaEncoderSettings | None = None
    """With [this table](#headimages-headaudio-headvideos), the head reads images."""
    audio: MediaEncoderSettings | None = None
    """With [this table](#headimages-headaudio-headvideos), the head reads audio."""
    videos: MediaEncoderSettings | None = None
    """With [this table](#headimages-headaudio-headvideos), the head reads video."""


@dataclass(frozen=True)
class CandidateInputs:
    layout: Layout
    states: list[StateFeatures]
    queries: OptionQueries


class CandidateHead(Head[CandidateSettings, CandidateInputs]):
    name = "candidate"
    settings_type = CandidateSettings
    has_reference = True

    def __init__(self, settings: CandidateSettings, resources: Resources) -> None:
        settings, embedder = create_embedder(
            settings,
            window=settings.window,
            chunked=True,
            prefix_every_chunk=settings.prefix_every_chunk,
            on_event=resources.on_event,
        )
        config, dtype = embedder.backbone.config, precision.resolve_dtype(settings.precision)
        layers = int(config.get("num_hidden_layers") or config.get("n_layers") or 0)
        if (depth := layers if settings.depth is None else settings.depth) > layers:
            raise InputError(f"head.depth is {depth}, but {settings.backbone} has {layers} layers.")
        tables = {medium: getattr(settings, medium) for medium in media.MEDIA_KEYS}
        encoders = {m: MediaEncoder(m, t, dtype, resources) for m, t in tables.items() if t}
        pinned: dict[str, Any] = {medium: encoder.settings for medium, encoder in encoders.items()}
        pinned |= {"depth": depth, "precision": str(dtype).removeprefix("torch.")}
        super().__init__(settings.model_copy(update=pinned), resources)
        self.embedder, self.media_encoders = embedder.with_hidden_size(), encoders
        self.text_encoder = TextFeatureEncoder(self.embedder, depth, settings.max_tokens, dtype)
        sizes = {"text": self.embedder.size} | {m: encoder.size for m, encoder in encoders.items()}
        self.scorer = CandidateScorer(sizes, settings.width, settings.dropout, settings.noise)
        self.log_scale = nn.Parameter(torch.tensor(math.log(settings.scale)))

    @property
    def supports(self) -> Support:
        kinds, budget = frozenset(get_args(Kind)), self.settings.training_tokens
        media_keys = frozenset(self.media_encoders)
        return Support(kinds, media_keys, any_length=False, training_tokens=budget)

    def check(self, records: Sequence[Record]) -> None:
        queries.check_limits(self.embedder, records)
        self._encode_files(records)

    def fits(self, records: Sequence[Record]) -> list[Fit]:
        limit = self.settings.max_tokens
        texts = [media.extract_text(record.state) for record in records]
        pairs = zip(texts, self.embedder.chunker.iter_chunks(texts), strict=True)
        counts = (sum(map(len, chunks)) if text else 0 for text, chunks in pairs)
        return [Fit(min(n, limit + 1), "deferred" if n > limit else None) for n in counts]

    def _encode_files(self, records: Sequence[Record]) -> list[StateFeatures]:
        """Return the features of each record's media files. Raise InputError for a bad file."""
        files, owners = [], {medium: dict[Path, str]() for medium in self.media_encoders}
        folder = self.resources.media
        for record in records:
            try:
                names = media.list_media_files(record.state)
                files.append([(m, resolve_media_path(name, Path(), folder)) for m, name in names])
            except ValueError as error:
                raise InputError(f"Record {record.id!r}: {error}.") from None
            for medium, path in files[-1]:
                owners[medium].setdefault(path, record.id)
        features = {m: self.media_encoders[m].encode(ids) for m, ids in owners.items() if ids}
        return [[(medium, features[medium][path]) for medium, path in paths] for paths in files]

    def _encode_states(self, records: Sequence[Record]) -> list[StateFeatures]:
        texts = [media.extract_text(record.state) for record in records]
        by_text = self.text_encoder.encode(list(filter(None, dict.fromkeys(texts))), self.resources)
        pairs = zip(texts, self._encode_files(records), strict=True)
        return [[("text", by_text[text]), *files] if text else files for text, files in pairs]

    def adopt(self, records: Sequence[Record]) -> None:
        sample = np.random.default_rng(0).permutation(len(records))[:_STATES_FOR_MOMENTS]
        states = self._encode_states([records[i] for i in sample])
        for name in self.scorer.inlets:
            features = [f for state in states for kind, f in state if kind == name]
            self.scorer.get_projection(name).standardise(features)

    def prepare(self, records: Sequence[Record]) -> CandidateInputs:
        options = queries.build_queries(self.embedder, records, self.resources)
        return CandidateInputs(Layout(records), self._encode_states(records), options)

    def features(self, records: Sequence[Record]) -> Tensor | None:
        """Concatenate each state's summaries. Return None unless all states have the same media."""
        states = self._encode_states(records)
        if len({tuple(kind for kind, _ in state) for state in states}) > 1 or not states[0]:
            return None
        rows = [torch.cat([normalize(f.summary, dim=0) for _, f in state]) for state in states]
        return normalize(torch.stack(rows))

    def lengths(self, prepared: CandidateInputs) -> Ints:
        tokens = np.array([sum(len(f.tokens) for _, f in state) for state in prepared.states])
        sizes = (prepared.queries.option_table >= 0).sum(axis=1)[prepared.queries.field_of]
        options: Ints = np.add.reduceat(sizes, prepared.layout.starts)
        return np.asarray((tokens + options) // _TOKENS_PER_UNIT + 1)

    def forward(self, prepared: CandidateInputs, records: Ints) -> Answers:
        device, options, layout = self.log_scale.device, prepared.queries, prepared.layout
        # Each distinct field of the batch is encoded once, and so is each distinct query.
        fields, field_of = np.unique(options.field_of[layout.fields(records)], return_inverse=True)
        option_counts = (options.option_table[fields] >= 0).sum(axis=1)
        used, table = compact_table(options.option_table[fields, : option_counts.max()])
        rows, field_rows = torch.from_numpy(table).to(device), torch.from_numpy(field_of).to(device)
        offered = padding_mask(option_counts.tolist(), device)
        encoded = embedding(rows, self._encode_queries(options, used))
        candidates = self.scorer.add_field_context(encoded, offered).flatten(0, 1)

        # `slots` has one row for each record, which indexes the candidates of all its fields.
        mask, counts, width = offered[field_rows], layout.counts[records], table.shape[1]
        flat = (field_rows[:, None] * width + torch.arange(width, device=device))[mask]
        sizes = np.add.reduceat(option_counts[field_of], counts.cumsum() - counts).tolist()
        slots = pad_sequence(list(flat.split(sizes)), batch_first=True)
        states = [prepared.states[i] for i in records]
        cosines = self._cosines(options, used, states).to(device).gather(1, rows.flatten()[slots])
        learned = self.scorer(embedding(slots, candidates), states)
        scores = (self.log_scale.exp() * cosines + learned)[padding_mask(sizes, device)]
        return Answers(scores.new_zeros(mask.shape).masked_scatter(mask, scores), mask)

    def _encode_queries(self, options: OptionQueries, used: Ints) -> Tensor:
        """Return [queries used, width]."""
        device, vocabulary = self.log_scale.device, options.token_embeddings

        def encode(batch: Ints) -> Tensor:
            ids = [options.tokens[i] for i in used[batch]]
            tokens = vocabulary[pad_sequence(ids, batch_first=True).to(vocabulary.device)]
            mask = padding_mask(list(map(len, ids)), device)
            sentences = options.sentence_embeddings[used[batch]]
            return self.scorer.encode_queries(tokens.to(device), mask, sentences.to(device))

        lengths = [len(options.tokens[i]) for i in used]
        return map_batches(encode, lengths, queries.MAX_PADDED_TOKENS // 16)

    def _cosines(self, options: OptionQueries, used: Ints, states: list[StateFeatures]) -> Tensor:
        """Return [records, queries used]. A state without text gets 0 for every option."""
        zeros = torch.zeros(self.embedder.size)
        texts = torch.stack([s[0][1].summary if s and s[0][0] == "text" else zeros for s in states])
        threshold = self.settings.label_cosine * texts.any(dim=1, keepdim=True)
        return threshold.where(options.blank[used], texts @ options.sentence_embeddings[used].T)

    def parameter_groups(self) -> list[ParameterGroup]:
        # The scale and the linear readout of the summaries learn at the full rate.
        linear, attention = list[nn.Parameter](), list[nn.Parameter]()
        for name, parameter in self.named_parameters():
            (linear if name == "log_scale" or ".read." in name else attention).append(parameter)
        return [ParameterGroup(linear), ParameterGroup(attention, self.settings.attention_rate)]

    @property
    def _feature_settings(self) -> dict[str, Any]:
        """Every setting that the frozen features depend on."""
        keys = {"backbone", "revision", "pooling", "prefix", "depth", "precision", "window"}
        keys |= {"sentence_transformers", "prefix_every_chunk", *media.MEDIA_KEYS}
        return dict(flatten_keys(self.settings.model_dump(include=keys)))

    def save(self, folder: Path) -> None:
        save_file({k: v.detach().cpu() for k, v in self.state_dict().items()}, folder / _WEIGHTS)
        (folder / _FEATURES).write_text(json.dumps(self._feature_settings, indent=2), "utf-8")

    @classmethod
    def load(cls, settings: CandidateSettings, folder: Path, resources: Resources) -> Self:
        head = cls(settings, resources)
        trained = {**settings.legacy_defaults, **json.loads((folder / _FEATURES).read_bytes())}
        current = head._feature_settings
        for key in trained | current:
            if trained.get(key) != current.get(key):
                raise ModelError(
                    f"The head in {folder} was trained with {key} = {trained.get(key)!r}, and "
                    f"can't run with {current.get(key)!r}. Restore its head.json, or train again."
                )
        head.load_state_dict(load_file(folder / _WEIGHTS))
        return head
