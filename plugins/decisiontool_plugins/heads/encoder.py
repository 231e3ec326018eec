"""The `encoder` head scores each option by the similarity of its embedding to the state's.

    logit = scale * cos(x + xW, e + d)

x embeds the state, and e embeds the option's name and description. The projection W and each
option's offset d start at zero. So an untrained head gives the backbone's own similarity, and an
option that training never saw is still scored from its text. With a `[head.lora]` table, the
encoder of states is trained as well.
"""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self, get_args

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from decisiontool.learning.encoders.conversion import TraceableModel
from decisiontool.learning.encoders.embedder import create_head_embedders
from decisiontool.learning.encoders.settings import EncoderSettings
from decisiontool.learning.encoders.torch_embedding import count_tokens, encode, make_traceable
from decisiontool.learning.head import Answers, Head, ParameterGroup
from decisiontool.learning.resources import Resources
from decisiontool.learning.trainer import distributed
from decisiontool_plugins.heads import lora
from decisiontool_runtime.arrays import Ints, deduplicate
from decisiontool_runtime.engine.chunking import Chunks
from decisiontool_runtime.engine.text_encoder import TextEncoder, embed_jointly
from decisiontool_runtime.heads.encoder import EncoderWeights, embed_options, measure_fits
from decisiontool_runtime.heads.option_text import OffsetIndex, OptionIdentity, identify_option
from decisiontool_runtime.heads.support import Fit, Support
from decisiontool_runtime.schema.distinct import deduplicate_fields
from decisiontool_runtime.schema.layout import Layout
from decisiontool_runtime.schema.records import Field, Kind, Record, as_text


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
        pinned, embedders = create_head_embedders(settings, resources)
        super().__init__(pinned, resources)
        self.embedder, self.embedders = embedders[0], embedders
        size = sum(embedder.size for embedder in embedders)
        self.slots = OffsetIndex([])
        self._memo: tuple[OffsetIndex, list[Field], tuple[Ints, Tensor, Tensor]] | None = None
        self.offsets = nn.Parameter(torch.zeros(0, size))
        self.projection = nn.Parameter(torch.zeros(size, size if self._projects else 0))
        self.log_scale = nn.Parameter(torch.tensor(math.log(settings.scale)))
        self.adapted: Any = settings.lora and lora.add_adapter(
            self.embedder.backbone, settings.lora
        )

    @property
    def supports(self) -> Support:
        return Support(frozenset(get_args(Kind)), any_length=self.settings.overlong == "chunk")

    def fits(self, records: Sequence[Record]) -> list[Fit]:
        return measure_fits(self.embedder.chunker, records, self.settings.overlong)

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
        states = (
            self._embed(texts) if self.adapted is None else self.embedder.chunker.tokenize(texts)
        )
        return EncoderInputs(Layout(records), np.array(state_of), states, field_of, *options)

    def _embed_options(self, fields: list[Field]) -> tuple[Ints, Tensor, Tensor]:
        """Return the `option_table`, `options` and `slots` of `EncoderInputs`.

        The last result is reused, because a server is asked the same questions again and again.
        """
        if (memo := self._memo) and memo[0] is self.slots and _are_identical(memo[1], fields):
            return memo[2]
        blank_no = self.settings.label_cosine is not None
        columns, vectors, slots = embed_options(fields, self._encoders, self.slots, blank_no)
        result = columns, torch.from_numpy(vectors), torch.from_numpy(slots)
        self._memo = self.slots, fields, result
        return result

    @property
    def _encoders(self) -> list[TextEncoder]:
        return [embedder.build_encoder(self.resources) for embedder in self.embedders]

    def _embed(self, texts: Sequence[str]) -> Tensor:
        return torch.from_numpy(embed_jointly(self._encoders, texts))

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
            x = encode(self.embedder, self.adapted, [prepared.states[i] for i in rows])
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

    def make_traceable(self) -> TraceableModel:
        """Merge the adapter into the encoder, for an export. The head can't train afterwards."""
        return make_traceable(self.embedder, self.adapted.merge_and_unload())

    def save(self, folder: Path) -> None:
        tensors = (self.offsets, self.projection, self.log_scale)
        EncoderWeights(self.slots, *(x.detach().cpu().numpy() for x in tensors)).save(folder)
        if self.adapted is not None:
            lora.save(self.adapted, self.embedder.backbone, folder)

    @classmethod
    def load(cls, settings: EncoderSettings, folder: Path, resources: Resources) -> Self:
        head = cls(settings, resources)
        weights = EncoderWeights.load(folder, len(head.projection))
        head.slots, head.offsets = weights.slots, nn.Parameter(torch.tensor(weights.offsets))
        head.projection.data.copy_(torch.tensor(weights.projection))
        head.log_scale.data.copy_(torch.tensor(weights.log_scale))
        if head.adapted is not None:
            lora.restore(head.adapted, folder)
        return head


def _are_identical(first: Sequence[Field], second: Sequence[Field]) -> bool:
    """Compare by identity, since equal descriptions can still differ in the order of their keys."""
    return list(map(id, first)) == list(map(id, second))
