"""Options that have taken others over. A head answers for all of them, and the chances add up."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from decisiontool.learning.head import Answers
from decisiontool.schema.records import Field, Record
from decisiontool.stats.scores import Ints


class OptionMerger:
    def __init__(self, records: Sequence[Record], *, widen: bool = True) -> None:
        """Pass `widen=False` for records that already list their absorbed options."""
        fields = [field for record in records for field in record.fields] if widen else []
        distinct = {id(field): field for field in fields}
        heirs = {key: _heirs(field) for key, field in distinct.items()}
        self.records, self._most = records, max(map(len, heirs.values()), default=0)
        if not self._most:
            return
        wider = {key: _widened(field) for key, field in distinct.items()}
        self.records = [replace(r, fields=tuple(wider[id(f)] for f in r.fields)) for r in records]
        self._sizes = torch.tensor([len(field.options) for field in fields])
        padded = {key: own + [-1] * (self._most - len(own)) for key, own in heirs.items()}
        self._heirs = torch.tensor([padded[id(field)] for field in fields])

    def merge_logits(self, answers: Answers, fields: Ints) -> Answers:
        """From the answers to `self.records`, at these fields, to those for the records given."""
        if not self._most:
            return answers
        logits = answers.logits
        sizes, heirs = (each[fields].to(logits.device) for each in (self._sizes, self._heirs))
        for extra in range(self._most):
            rows = (heirs[:, extra] >= 0).nonzero()[:, 0]
            own = (rows, heirs[rows, extra])
            logits = logits.index_put(own, logits[own].logaddexp(logits[rows, sizes[rows] + extra]))
        width = int(sizes.max())
        mask = torch.arange(width, device=logits.device) < sizes[:, None]
        return Answers(logits[:, :width], mask, answers.defer)


def _heirs(field: Field) -> list[int]:
    return [place for place, option in enumerate(field.options) for _ in option.absorbed]


def _widened(field: Field) -> Field:
    extra = tuple(each for option in field.options for each in option.absorbed)
    return replace(field, options=field.options + extra) if extra else field
