"""An example head with no backbone. It learns a hashed weight for each option and word."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Self
from zlib import crc32

import torch
from safetensors.torch import load_model, save_model
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from decisiontool.learning.head import Answers, Head, ParameterGroup, Resources, Support
from decisiontool.profiles import Settings
from decisiontool.schema.records import Field, Record, as_text
from decisiontool.stats.scores import Ints

Prepared = list[list[Tensor]]
"""For each field of each record, the [options, words] indices of its weights."""


class WordsSettings(Settings):
    buckets: int = 1 << 18


class WordsHead(Head[WordsSettings, Prepared]):
    name = "words"
    settings_type = WordsSettings

    def __init__(self, settings: WordsSettings, resources: Resources) -> None:
        super().__init__(settings, resources)
        self.weights = nn.Parameter(torch.zeros(settings.buckets))

    @property
    def supports(self) -> Support:
        return Support(frozenset({"choice"}))

    def prepare(self, records: Sequence[Record]) -> Prepared:
        return [[self._hash_words(record, field) for field in record.fields] for record in records]

    def _hash_words(self, record: Record, field: Field) -> Tensor:
        # The empty word gives each option a bias. An option's key survives a rename.
        words = ["", *re.findall(r"\w+", as_text(record.state).lower())]
        hashes = [[crc32(f"{key}\0{word}".encode()) for word in words] for key in field.keys]
        return torch.tensor(hashes) % self.settings.buckets

    def forward(self, prepared: Prepared, records: Ints) -> Answers:
        rows = [self.weights[indices].sum(dim=1) for i in records for indices in prepared[i]]
        masks = [torch.ones_like(row, dtype=torch.bool) for row in rows]
        return Answers(pad_sequence(rows, batch_first=True), pad_sequence(masks, batch_first=True))

    def parameter_groups(self) -> list[ParameterGroup]:
        return [ParameterGroup([self.weights])]

    def save(self, folder: Path) -> None:
        save_model(self, str(folder / "words.safetensors"))

    @classmethod
    def load(cls, settings: WordsSettings, folder: Path, resources: Resources) -> Self:
        load_model(head := cls(settings, resources), folder / "words.safetensors")
        return head
