"""The `encoder` head scores each option by the similarity of its embedding to the state's.

    logit = scale * cos(x + xW, e + d)

x embeds the state, and e embeds the option's name and description. The projection W and each
option's offset d start at zero. So an untrained head gives the backbone's own similarity, and an
option that training never saw is still scored from its text. With a `[head.lora]` table, the
encoder of states is trained as well.
"""

import json
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal, Self, get_args

import numpy as np
import torch
from pydantic import Field as Key
from pydantic import ValidationInfo, field_validator
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from torch.nn.functional import normalize

from decisiontool.learning.head import Answers, Head, ParameterGroup
from decisiontool.learning.resources import Resources
from decisiontool.learning.trainer import distributed
from decisiontool_plugins.heads import lora
from decisiontool_plugins.heads.embeddings.embedder import (
    BackboneSettings,
    Chunks,
    EmbeddingSettings,
    count_tokens,
    create_embedder,
)
from decisiontool_plugins.heads.lora import LoraSettings
from decisiontool_runtime.arrays import Ints, deduplicate, deduplicate_rows
from decisiontool_runtime.heads.option_text import (
    OffsetIndex,
    OptionIdentity,
    format_option_text,
    identify_option,
    is_negated_label,
)
from decisiontool_runtime.heads.support import Fit, Support
from decisiontool_runtime.schema.distinct import deduplicate_fields
from decisiontool_runtime.schema.layout import Layout
from decisiontool_runtime.schema.records import Field, Kind, Option, Record, as_text

_WEIGHTS = "weights.safetensors"
_OPTIONS = "options.json"
_OVERLONG: dict[str, Any] = {"chunk": "chunked", "truncate": "truncated", "defer": "deferred"}


class EncoderSettings(EmbeddingSettings):
    companions: list[BackboneSettings] = Key(default_factory=list)
    """More frozen encoders, whose embeddings are concatenated with the backbone's. Each is a table
    with `backbone`, `revision`, `sentence_transformers`, `pooling` and `prefix`. They can't be
    combined with `lora`."""
    max_tokens: int | None = Key(default=None, ge=8)
    """The window, in tokens. The default is each encoder's `max_seq_length`, or else 256."""
    overlong: Literal["chunk", "truncate", "defer"] = "chunk"
    """What to do with a [state that exceeds the window](requests.md#long-texts)."""
    scale: float = Key(default=25.0, gt=0)
    """The initial value of the factor that turns a cosine into a logit."""
    label_cosine: float | None = None
    """An untrained head applies an independent label when the cosine is above this value. If this
    is unset, the label's text is compared with its negation instead."""
    noise: float = Key(default=0.0, ge=0)
    """The length of the Gaussian noise that training adds to a state's unit vector."""
    offset_rate: float = Key(default=1.0, ge=0)
    """The options' offsets learn at this multiple of `learning_rate`. 0 freezes them."""
    projection_rate: float = Key(default=0.05, ge=0)
    """The projection W learns at this multiple of `learning_rate`."""
    scale_rate: float = Key(default=1.0, ge=0)
    """The scale learns at this multiple of `learning_rate`."""
    lora: LoraSettings | None = None
    """With [this table](#headlora), the state's encoder is trained too."""

    @field_validator("lora")
    @classmethod
    def _check_lora(cls, value: LoraSettings | None, info: ValidationInfo) -> LoraSettings | None:
        if value is not None and info.data.get("companions"):
            raise ValueError("can't be combined with head.companions, which are frozen")
        return value

    @property
    def inheriting_companions(self) -> list[BackboneSettings]:
        """The companions, which inherit `sentence_transformers = false` unless they set the key."""
        if self.sentence_transformers is not False:
            return self.companions
        return [
            other.model_copy(update={"sentence_transformers": bool(other.sentence_transformers)})
            for other in self.companions
        ]


@dataclass(frozen=True)
class EncoderInputs:
    layout: Layout
    state_of: Ints
    """[records]: each record's row of `states`."""
    states: Tensor | list[Chunks]
    """The frozen features of the distinct states, or their tokens if the encoder is trained."""
    field_of: Ints
    """[fields]: each field's row of `option_table`."""
    option_table: Ints
    """[distinct fields, K]: each option's row of `options`, padded with -1."""
    options: Tensor
    """The options' embeddings. With `label_cosine`, an independent label's "no" is all zeros."""
    slots: Tensor
    """Each option's row of the offsets, or -1 if it has no offset."""


class EncoderHead(Head[EncoderSettings, EncoderInputs]):
    name = "encoder"
    settings_type = EncoderSettings

    def __init__(self, settings: EncoderSettings, resources: Resources) -> None:
        create = partial(
            create_embedder,
            window=settings.max_tokens,
            chunked=settings.overlong == "chunk",
            prefix_every_chunk=settings.prefix_every_chunk,
            on_event=resources.on_event,
        )
        pinned, embedder = create(settings)
        companions = [create(companion) for companion in settings.inheriting_companions]
        update = {"companions": [companion for companion, _ in companions]}
        super().__init__(pinned.model_copy(update=update), resources)
        self.embedder, self.companions = embedder, [other for _, other in companions]
        size = sum(encoder.size for encoder in (embedder, *self.companions))
        self.slots = OffsetIndex([])
        self._memo: tuple[OffsetIndex, list[Field], tuple[Ints, Tensor, Tensor]] | None = None
        self.offsets = nn.Parameter(torch.zeros(0, size))
        self.projection = nn.Parameter(torch.zeros(size, size if self._projects else 0))
        self.log_scale = nn.Parameter(torch.tensor(math.log(settings.scale)))
        self.adapted: Any = settings.lora and lora.add_adapter(embedder.backbone, settings.lora)

    @property
    def supports(self) -> Support:
        return Support(frozenset(get_args(Kind)), any_length=self.embedder.chunked)

    def fits(self, records: Sequence[Record]) -> list[Fit]:
        fits, overlong = [], _OVERLONG[self.settings.overlong]
        for chunks in self.embedder.iter_chunks([as_text(record.state) for record in records]):
            tokens = sum(map(len, chunks if self.embedder.chunked else chunks[:1]))
            fits.append(Fit(tokens, overlong if len(chunks) > 1 else None))
        return fits

    def adopt(self, records: Sequence[Record]) -> None:
        offered: Counter[OptionIdentity] = Counter()
        fields, field_of = deduplicate_fields(records)
        for field, times in zip(fields, np.bincount(field_of).tolist(), strict=True):
            offered.update({identify_option(field, option): times for option in field.options})
        # An offset for an option that is offered once could only memorise that row.
        new = sorted(i for i, times in offered.items() if times > 1 and i not in self.slots.index)
        # A new offset starts from the one that its option already uses, so no answer changes.
        slots = torch.tensor([self.slots.find(i) for i in new], dtype=torch.long)
        self.offsets = nn.Parameter(torch.cat([self.offsets, self._gather_offsets(slots)]).detach())
        self.slots = OffsetIndex([*self.slots.index, *new])

    def prepare(self, records: Sequence[Record]) -> EncoderInputs:
        texts, state_of = deduplicate(as_text(record.state) for record in records)
        fields, field_of = deduplicate_fields(records)
        options = self._embed_options(fields)
        states = self._embed(texts) if self.adapted is None else self.embedder.tokenize(texts)
        return EncoderInputs(Layout(records), np.array(state_of), states, field_of, *options)

    def _embed_options(self, fields: list[Field]) -> tuple[Ints, Tensor, Tensor]:
        """Return the `option_table`, `options` and `slots` of `EncoderInputs`.

        The last result is reused, because a server is asked the same questions again and again.
        """
        if (memo := self._memo) and memo[0] is self.slots and _are_identical(memo[1], fields):
            return memo[2]
        rows = [[self._describe(field, option) for option in field.options] for field in fields]
        options, table = deduplicate_rows(rows)
        texts, text_of = deduplicate(text for text, _ in options if text is not None)
        embedded = self._embed(texts)
        vectors = embedded.new_zeros(len(options), embedded.shape[1])
        vectors[torch.tensor([text is not None for text, _ in options])] = embedded[text_of]
        result = table, vectors, torch.tensor([slot for _, slot in options])
        self._memo = self.slots, fields, result
        return result

    def _describe(self, field: Field, option: Option) -> tuple[str | None, int]:
        """Return the option's text (None if `label_cosine` scores it) and its slot."""
        blank = self.settings.label_cosine is not None and is_negated_label(field, option)
        text = None if blank else format_option_text(field, option)
        return text, self.slots.find(identify_option(field, option))

    def _embed(self, texts: Sequence[str]) -> Tensor:
        """Concatenate the frozen encoders' unit vectors, so that a cosine is the mean of theirs."""
        encoders = (self.embedder, *self.companions)
        parts = [encoder.embed_frozen(texts, self.resources) for encoder in encoders]
        return torch.cat(parts, dim=1) / math.sqrt(len(parts)) if self.companions else parts[0]

    def features(self, records: Sequence[Record]) -> Tensor:
        texts, state_of = deduplicate(as_text(record.state) for record in records)
        return self._embed(texts)[state_of]

    def lengths(self, prepared: EncoderInputs) -> Ints | None:
        if isinstance(prepared.states, Tensor):
            return None
        return count_tokens(prepared.states)[prepared.state_of]

    def forward(self, prepared: EncoderInputs, records: Ints) -> Answers:
        device = self.projection.device
        rows = prepared.state_of[records]
        if isinstance(prepared.states, Tensor):
            x = prepared.states[torch.from_numpy(rows)].to(device)
        else:
            x = self.embedder.encode(self.adapted, [prepared.states[i] for i in rows])
        if self.training and self.settings.noise:
            x = x + distributed.draw_noise_like(x) * (self.settings.noise / math.sqrt(x.shape[1]))
        x = normalize(x + x @ self.projection if self._projects else x, dim=1)

        # Each option of the batch is computed once, however many fields offer it.
        table = prepared.option_table[prepared.field_of[prepared.layout.fields(records)]]
        used, columns = map(torch.from_numpy, np.unique(table.clip(min=0), return_inverse=True))
        e = prepared.options[used].to(device)
        blank, e = ~e.any(dim=1), e + self._gather_offsets(prepared.slots[used])
        if blank.any():
            cosines = x @ e.where(blank[:, None], normalize(e, dim=1)).T
            cosines = cosines + blank * (self.settings.label_cosine or 0)
        else:
            cosines = x @ normalize(e, dim=1).T
        counts = torch.from_numpy(prepared.layout.counts[records]).to(device)
        by_field = cosines.repeat_interleave(counts, dim=0, output_size=len(table))
        logits = self.log_scale.exp() * by_field.gather(1, columns.reshape(table.shape).to(device))
        return Answers(logits, mask=torch.from_numpy(table >= 0).to(device))

    @property
    def _projects(self) -> bool:
        """Whether W is applied. A frozen W stays zero, yet would take most of a step's time."""
        return self.settings.projection_rate > 0

    def _gather_offsets(self, slots: Tensor) -> Tensor:
        """Return the offsets in these slots, with zeros for slot -1."""
        zeros = self.offsets.new_zeros(1, self.offsets.shape[1])
        return torch.cat([zeros, self.offsets]).index_select(0, slots.to(zeros.device) + 1)

    def parameter_groups(self) -> list[ParameterGroup]:
        groups = [
            ParameterGroup([self.offsets], self.settings.offset_rate),
            ParameterGroup([self.projection], self.settings.projection_rate),
            ParameterGroup([self.log_scale], self.settings.scale_rate),
        ]
        if self.adapted is not None:
            groups += lora.group_parameters(self.adapted)
        return groups

    def save(self, folder: Path) -> None:
        weights = {name: p.detach().cpu() for name, p in self.named_parameters(recurse=False)}
        save_file(weights, folder / _WEIGHTS)
        (folder / _OPTIONS).write_text(json.dumps(list(self.slots.index)), encoding="utf-8")
        if self.adapted is not None:
            lora.save(self.adapted, self.embedder.backbone, folder)

    @classmethod
    def load(cls, settings: EncoderSettings, folder: Path, resources: Resources) -> Self:
        head = cls(settings, resources)
        identities = json.loads((folder / _OPTIONS).read_text(encoding="utf-8"))
        head.slots = OffsetIndex([OptionIdentity(*entry) for entry in identities])
        head.offsets = nn.Parameter(torch.zeros(len(identities), len(head.projection)))
        weights = load_file(folder / _WEIGHTS)
        for name, parameter in head.named_parameters(recurse=False):
            parameter.data.copy_(weights[name].reshape(parameter.shape))
        if head.adapted is not None:
            lora.restore(head.adapted, folder)
        return head


def _are_identical(first: Sequence[Field], second: Sequence[Field]) -> bool:
    """Compare by identity, since equal descriptions can still differ in the order of their keys."""
    return list(map(id, first)) == list(map(id, second))
