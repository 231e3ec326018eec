"""The `encoder` head: how close a state's embedding is to each option's.

    logit = scale * cos(x + xW, e + d)

x embeds the state and e the option's name and description. W and each option's offset d start at
zero, so an untrained head is the backbone's own similarity, and an option that it never saw still
works from its text. With a `[head.lora]` table, the encoder of states is trained as well.
"""

import json
import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any, Literal, Self, get_args

import numpy as np
import torch
from pydantic import Field as Key
from pydantic import ValidationInfo, field_validator
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from torch.nn.functional import normalize, pad

from decisiontool.learning.head import Answers, Fit, Head, ParameterGroup, Resources, Support
from decisiontool.learning.rows import Layout
from decisiontool.learning.trainer import distributed
from decisiontool.schema.distinct import deduplicate_fields
from decisiontool.schema.records import Field, Kind, Record, as_text
from decisiontool.stats.scores import Ints
from decisiontool_plugins.heads import lora
from decisiontool_plugins.heads.embeddings.embedder import (
    BackboneSettings,
    Chunks,
    Embedder,
    EmbeddingSettings,
    count_tokens,
    resolve_backbone,
)
from decisiontool_plugins.heads.lora import LoraSettings
from decisiontool_plugins.heads.option_text import (
    OffsetIndex,
    OptionIdentity,
    format_option_text,
    identify_option,
)

_WEIGHTS = "weights.safetensors"
_OPTIONS = "options.json"
_HANDLED: dict[str, Any] = {"chunk": "chunked", "truncate": "truncated", "defer": "deferred"}
_RECORDS_TOKENIZED_AT_ONCE = 4096


class EncoderSettings(EmbeddingSettings):
    companions: list[BackboneSettings] = Key(default_factory=list)
    """More frozen encoders: tables with `backbone`, `revision`, `sentence_transformers`, `pooling`
    and `prefix`. Their embeddings are joined to the backbone's. Not with `lora`."""
    max_tokens: int | None = Key(default=None, ge=8)
    """The window. By default, each encoder's own `max_seq_length`, or else 256."""
    overlong: Literal["chunk", "truncate", "defer"] = "chunk"
    """What to do with a longer state; see [Deciding](requests.md#long-texts)."""
    scale: float = Key(default=25.0, gt=0)
    """The starting multiple of the cosine."""
    label_cosine: float | None = None
    """Untrained, an independent label applies above this cosine. Without it, the label is compared
    with "not" the label."""
    noise: float = Key(default=0.0, ge=0)
    """The length of the Gaussian noise that training adds to a state's unit vector."""
    offset_rate: float = Key(default=1.0, ge=0)
    """The options' offsets learn at this multiple of `learning_rate`. 0 freezes them."""
    projection_rate: float = Key(default=0.05, ge=0)
    """The same for the projection W."""
    scale_rate: float = Key(default=1.0, ge=0)
    """The same for the scale."""
    lora: LoraSettings | None = None
    """With [this table](#headlora), the state's encoder is trained too."""

    @field_validator("lora")
    @classmethod
    def _alone(cls, value: LoraSettings | None, info: ValidationInfo) -> LoraSettings | None:
        if value is not None and info.data.get("companions"):
            raise ValueError("can't be combined with head.companions, which are frozen")
        return value

    @property
    def inheriting_companions(self) -> list[BackboneSettings]:
        """`sentence_transformers = false` also holds for companions that don't set that key."""
        if self.sentence_transformers is not False:
            return self.companions
        return [
            each.model_copy(update={"sentence_transformers": bool(each.sentence_transformers)})
            for each in self.companions
        ]


@dataclass(frozen=True)
class EncoderInputs:
    layout: Layout
    state_of: Ints
    """[records]: a row of `states`."""
    states: Tensor | list[Chunks]
    """Frozen features, or tokens when the encoder is trained."""
    menu_of: Ints
    """[fields]: a row of `menus`."""
    menus: Ints
    """[distinct fields, K]: rows of `options`, padded with -1."""
    options: Tensor
    """Zero for the no of an independent label, under `label_cosine`."""
    slots: Tensor
    """For each row of `options`, its row of the offsets, or -1 for none."""


class EncoderHead(Head[EncoderSettings, EncoderInputs]):
    name = "encoder"
    settings_type = EncoderSettings

    def __init__(self, settings: EncoderSettings, resources: Resources) -> None:
        own, backbone, modules = resolve_backbone(settings, resources.on_event)
        others = [
            resolve_backbone(each, resources.on_event) for each in settings.inheriting_companions
        ]
        super().__init__(own.model_copy(update={"companions": [o[0] for o in others]}), resources)
        self.embedder, *self.companions = (
            Embedder.from_settings(
                *each,
                window=settings.max_tokens,
                chunked=settings.overlong == "chunk",
                prefix_every_chunk=settings.prefix_every_chunk,
            )
            for each in ((own, backbone, modules), *others)
        )
        size = sum(each.size for each in (self.embedder, *self.companions))
        self.slots = OffsetIndex([])
        self._last_menus: tuple[OffsetIndex, list[Field], tuple[Ints, Tensor, Tensor]] | None = None
        self.offsets = nn.Parameter(torch.zeros(0, size))
        self.projection = nn.Parameter(torch.zeros(size, size if self._projects else 0))
        self.log_scale = nn.Parameter(torch.tensor(math.log(settings.scale)))
        self.adapted: Any = lora.add_adapter(backbone, settings.lora) if settings.lora else None

    @property
    def supports(self) -> Support:
        return Support(frozenset(get_args(Kind)), any_length=self.embedder.chunked)

    def fits(self, records: Sequence[Record]) -> list[Fit]:
        fits = []
        for start in range(0, len(records), _RECORDS_TOKENIZED_AT_ONCE):
            part = records[start : start + _RECORDS_TOKENIZED_AT_ONCE]
            for chunks in self.embedder.split_into_chunks(
                [as_text(record.state) for record in part]
            ):
                read = chunks if self.embedder.chunked else chunks[:1]
                handled = _HANDLED[self.settings.overlong] if len(chunks) > 1 else None
                fits.append(Fit(sum(map(len, read)), handled))
        return fits

    def adopt(self, records: Sequence[Record]) -> None:
        offered: Counter[OptionIdentity] = Counter()
        fields, field_of = deduplicate_fields(records)
        for field, times in zip(fields, np.bincount(field_of).tolist(), strict=True):
            offered.update({identify_option(field, option): times for option in field.options})
        # An offset for an option that is offered once could only memorise that row.
        new = sorted(i for i, times in offered.items() if times > 1 and i not in self.slots.index)
        inherited = self._offsets(torch.tensor([self.slots.find(i) for i in new], dtype=torch.long))
        self.offsets = nn.Parameter(torch.cat([self.offsets, inherited]).detach())
        self.slots = OffsetIndex([*self.slots.index, *new])

    def prepare(self, records: Sequence[Record]) -> EncoderInputs:
        states, state_of = _distinct_states(records)
        fields, menu_of = deduplicate_fields(records)
        menus, options, slots = self._menus(fields)
        return EncoderInputs(
            layout=Layout(records),
            state_of=np.array(state_of),
            states=self._frozen(states) if self.adapted is None else self.embedder.tokenize(states),
            menu_of=menu_of,
            menus=menus,
            options=options,
            slots=slots,
        )

    def _menus(self, fields: list[Field]) -> tuple[Ints, Tensor, Tensor]:
        """The last are remembered, since a server is asked the same ones again and again."""
        if (last := self._last_menus) and last[0] is self.slots and _same(last[1], fields):
            return last[2]
        options: dict[tuple[str | None, int], int] = {}
        menus = np.full((len(fields), max(len(field.options) for field in fields)), -1)
        levelled = self.settings.label_cosine is not None
        for menu, field in zip(menus, fields, strict=True):
            for k, option in enumerate(field.options):
                blank = levelled and field.label is not None and option.key == "false"
                text = None if blank else format_option_text(field, option)
                entry = (text, self.slots.find(identify_option(field, option)))
                menu[k] = options.setdefault(entry, len(options))
        texts = list(dict.fromkeys(text for text, _ in options if text is not None))
        embedded, places = pad(self._frozen(texts), (0, 0, 0, 1)), dict(zip(texts, count()))
        rows = [-1 if text is None else places[text] for text, _ in options]
        found = menus, embedded[rows], torch.tensor([slot for _, slot in options])
        self._last_menus = self.slots, fields, found
        return found

    def _frozen(self, texts: Sequence[str]) -> Tensor:
        """Every backbone's unit vector, joined into one. A cosine is then the mean of theirs."""
        parts = [
            each.embed_frozen(texts, self.resources) for each in (self.embedder, *self.companions)
        ]
        return torch.cat(parts, dim=1) / math.sqrt(len(parts)) if self.companions else parts[0]

    def features(self, records: Sequence[Record]) -> Tensor:
        states, state_of = _distinct_states(records)
        return self._frozen(states)[state_of]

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
        menus = prepared.menus[prepared.menu_of[prepared.layout.fields(records)]]
        used, columns = map(torch.from_numpy, np.unique(menus.clip(min=0), return_inverse=True))
        e = prepared.options[used].to(device)
        blank, e = ~e.any(dim=1), e + self._offsets(prepared.slots[used])
        if blank.any():
            cosines = x @ e.where(blank[:, None], normalize(e, dim=1)).T
            cosines = cosines + blank * (self.settings.label_cosine or 0)
        else:
            cosines = x @ normalize(e, dim=1).T
        counts = torch.from_numpy(prepared.layout.counts[records]).to(device)
        by_field = cosines.repeat_interleave(counts, dim=0, output_size=len(menus))
        logits = self.log_scale.exp() * by_field.gather(1, columns.reshape(menus.shape).to(device))
        return Answers(logits, mask=torch.from_numpy(menus >= 0).to(device))

    @property
    def _projects(self) -> bool:
        """A projection that never moves stays at zero, and would be most of a step's time."""
        return self.settings.projection_rate > 0

    def _offsets(self, slots: Tensor) -> Tensor:
        none = self.offsets.new_zeros(1, self.offsets.shape[1])
        return torch.cat([none, self.offsets]).index_select(0, slots.to(none.device) + 1)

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
        own = {name: value.detach().cpu() for name, value in self.named_parameters(recurse=False)}
        save_file(own, folder / _WEIGHTS)
        (folder / _OPTIONS).write_text(json.dumps(list(self.slots.index)), encoding="utf-8")
        if self.adapted is not None:
            lora.save(self.adapted, self.embedder.backbone, folder)

    @classmethod
    def load(cls, settings: EncoderSettings, folder: Path, resources: Resources) -> Self:
        head = cls(settings, resources)
        listed = json.loads((folder / _OPTIONS).read_text(encoding="utf-8"))
        head.slots = OffsetIndex([OptionIdentity(*entry) for entry in listed])
        head.offsets = nn.Parameter(torch.zeros(len(listed), len(head.projection)))
        weights = load_file(folder / _WEIGHTS)
        for name, parameter in head.named_parameters(recurse=False):
            parameter.data.copy_(weights[name].reshape(parameter.shape))
        if head.adapted is not None:
            lora.restore(head.adapted, folder)
        return head


def _same(these: Sequence[Field], those: Sequence[Field]) -> bool:
    """By identity: descriptions that are equal as objects can still differ in their keys' order."""
    return list(map(id, these)) == list(map(id, those))


def _distinct_states(records: Sequence[Record]) -> tuple[list[str], list[int]]:
    """The states' texts without repeats, and each record's place among them."""
    places: dict[str, int] = {}
    state_of = [places.setdefault(as_text(record.state), len(places)) for record in records]
    return list(places), state_of
