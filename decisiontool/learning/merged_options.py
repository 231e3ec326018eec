"""Adds the probability of each merged option to the option that absorbed it."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from decisiontool.learning.head import Answers
from decisiontool_runtime.arrays import Ints
from decisiontool_runtime.schema.records import Field, Record


class OptionMerger:
    """Appends absorbed options to each field for the head, and merges their logits afterwards."""

    def __init__(self, records: Sequence[Record], *, widen: bool = True) -> None:
        """Pass `widen=False` for records that already list their absorbed options."""
        fields = [field for record in records for field in record.fields] if widen else []
        distinct = {id(field): field for field in fields}
        targets = {key: _list_targets(field) for key, field in distinct.items()}
        self.records = records
        self._max_absorbed = max(map(len, targets.values()), default=0)
        if not self._max_absorbed:
            return
        wider = {key: _append_absorbed(field) for key, field in distinct.items()}
        self.records = [replace(r, fields=tuple(wider[id(f)] for f in r.fields)) for r in records]
        self._sizes = torch.tensor([len(field.options) for field in fields])
        padded = {key: row + [-1] * (self._max_absorbed - len(row)) for key, row in targets.items()}
        self._targets = torch.tensor([padded[id(field)] for field in fields])

    def merge_logits(self, answers: Answers, fields: Ints) -> Answers:
        """Convert answers for `self.records` into answers for the original records.

        `fields` holds the index of each row of `answers` among all the records' fields.
        """
        if not self._max_absorbed:
            return answers
        logits = answers.logits
        sizes, targets = (t[fields].to(logits.device) for t in (self._sizes, self._targets))
        for extra in range(self._max_absorbed):
            rows = (targets[:, extra] >= 0).nonzero()[:, 0]
            cells, absorbed = (rows, targets[rows, extra]), logits[rows, sizes[rows] + extra]
            logits = logits.index_put(cells, logits[cells].logaddexp(absorbed))
        width = int(sizes.max())
        mask = torch.arange(width, device=logits.device) < sizes[:, None]
        return Answers(logits[:, :width], mask, answers.defer)


def _list_targets(field: Field) -> list[int]:
    """Return, for each absorbed option, the index of the option that absorbed it."""
    return [index for index, option in enumerate(field.options) for _ in option.absorbed]


def _append_absorbed(field: Field) -> Field:
    extra = tuple(old for option in field.options for old in option.absorbed)
    return replace(field, options=field.options + extra) if extra else field
