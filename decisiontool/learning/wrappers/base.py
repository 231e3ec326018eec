"""Defines the base class of heads that wrap another head."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Self

from torch import Tensor, dtype

from decisiontool.learning.head import AnyHead, Head, ParameterGroup, Prepared, S
from decisiontool.learning.resources import Resources
from decisiontool.learning.wrappers import storage
from decisiontool.schema.channels import ChannelRows
from decisiontool_runtime.arrays import Floats
from decisiontool_runtime.heads.support import Fit, Support
from decisiontool_runtime.heads.wrapper_settings import INNER
from decisiontool_runtime.schema.records import Content, Record


class WrapperHead(Head[S, Prepared]):
    """A head that delegates to `inner` whatever its subclass doesn't override."""

    def __init__(self, settings: S, resources: Resources, inner: AnyHead) -> None:
        super().__init__(settings, resources)
        self.inner = inner

    @property
    def supports(self) -> Support:
        return self.inner.supports

    @property
    def precision(self) -> dtype:
        return self.inner.precision

    @property
    def separate(self) -> bool:
        return self.inner.separate

    def parts(self, records: Sequence[Record]) -> list[tuple[AnyHead, Sequence[Record]]]:
        return self.inner.parts(records)

    def fits(self, records: Sequence[Record]) -> list[Fit]:
        return self.inner.fits(records)

    def adopt(self, records: Sequence[Record]) -> None:
        self.inner.adopt(records)

    def features(self, records: Sequence[Record]) -> Tensor | None:
        return self.inner.features(records)

    def confidence(self, top_probability: Floats) -> Floats:
        return self.inner.confidence(top_probability)

    @property
    def channels(self) -> Mapping[str, tuple[str, ...]]:
        return self.inner.channels

    def adopt_channel(self, rows: ChannelRows) -> None:
        self.inner.adopt_channel(rows)

    def auxiliary(self, states: Sequence[Content]) -> Mapping[str, Tensor]:
        return self.inner.auxiliary(states)

    def parameter_groups(self) -> list[ParameterGroup]:
        return self.inner.parameter_groups()

    def save(self, folder: Path) -> None:
        storage.save_head(self.inner, folder / INNER)

    @classmethod
    def load(cls, settings: S, folder: Path, resources: Resources) -> Self:
        return cls(settings, resources, storage.load_head(folder / INNER, resources))
