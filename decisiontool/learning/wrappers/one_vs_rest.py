"""Turns a head's logits for a choice into independent log-odds of success for each option."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from torch import nn

from decisiontool.learning.head import Answers, AnyHead, ParameterGroup
from decisiontool.learning.inference import predict_logits
from decisiontool.learning.resources import Resources
from decisiontool.learning.rows import Rows
from decisiontool.learning.wrappers.base import WrapperHead
from decisiontool.stats.outcome_likelihood import fit_platt_scaling
from decisiontool_runtime.arrays import Flags, Floats, Ints
from decisiontool_runtime.heads.wrapper_settings import OneVsRestSettings
from decisiontool_runtime.heads.wrappers import LINE_FILE
from decisiontool_runtime.schema.layout import Layout
from decisiontool_runtime.schema.records import Record

# If the starting logits are uninformative, the best slope is 0, which would block every gradient.
# A higher floor lets the noise in those logits through, and fitted the tuning rows less well.
_MIN_SLOPE = 0.1


@dataclass(frozen=True)
class OneVsRestInputs:
    inner: Any
    layout: Layout
    is_choice: Flags


class OneVsRestHead(WrapperHead[OneVsRestSettings, OneVsRestInputs]):
    """Maps the inner head's logits to log-odds with a learned slope and intercept.

    The map is needed because a softmax ignores the level of its logits, so that level is arbitrary.
    """

    name = "separate"
    settings_type = OneVsRestSettings

    def __init__(self, settings: OneVsRestSettings, resources: Resources, inner: AnyHead) -> None:
        super().__init__(settings, resources, inner)
        self.line = nn.Parameter(torch.zeros(2))
        """The log of the slope, and the log-odds at the centre."""

    @classmethod
    def from_rows(cls, inner: AnyHead, rows: Rows) -> Self:
        """Wrap `inner`, and initialise the map by Platt scaling on the rows' outcomes."""
        assert rows.feedback.separate is not None
        choices = rows.keep(rows.feedback.separate)
        observed = choices.feedback.observed()
        taken = predict_logits(inner, choices.records)[np.arange(len(choices)), observed.action]
        head = cls(OneVsRestSettings(centre=float(taken.mean())), inner.resources, inner)
        slope, level = fit_platt_scaling(taken - head.settings.centre, observed, _MIN_SLOPE)
        head.line.data = torch.tensor([np.log(slope), level], dtype=torch.float32)
        return head

    @property
    def separate(self) -> bool:
        return True

    def prepare(self, records: Sequence[Record]) -> OneVsRestInputs:
        is_choice = np.array([f.kind == "choice" for record in records for f in record.fields])
        return OneVsRestInputs(self.inner.prepare(records), Layout(records), is_choice)

    def lengths(self, prepared: OneVsRestInputs) -> Ints | None:
        return self.inner.lengths(prepared.inner)

    def familiarity(self, prepared: OneVsRestInputs) -> Floats | None:
        return self.inner.familiarity(prepared.inner)

    def forward(self, prepared: OneVsRestInputs, records: Ints) -> Answers:
        answers: Answers = self.inner(prepared.inner, records)
        logits = answers.logits.float().masked_fill(~answers.mask, 0)
        odds = self.line[0].exp() * (logits - self.settings.centre) + self.line[1]
        is_choice = torch.from_numpy(prepared.is_choice[prepared.layout.fields(records)])
        return replace(answers, logits=odds.where(is_choice.to(odds.device)[:, None], logits))

    def parameter_groups(self) -> list[ParameterGroup]:
        return [*self.inner.parameter_groups(), ParameterGroup([self.line])]

    def save(self, folder: Path) -> None:
        super().save(folder)
        save_file({"line": self.line.detach().cpu()}, folder / LINE_FILE)

    @classmethod
    def load(cls, settings: OneVsRestSettings, folder: Path, resources: Resources) -> Self:
        head = super().load(settings, folder, resources)
        head.line.data.copy_(load_file(folder / LINE_FILE)["line"])
        return head
