"""Adds the probability of each merged option to the option that absorbed it."""

from collections.abc import Sequence

import torch

from decisiontool.learning.head import Answers
from decisiontool_runtime.arrays import Ints
from decisiontool_runtime.schema.records import Record, unmerge_options


class OptionMerger:
    """Appends absorbed options to each field for the head, and merges their logits afterwards."""

    def __init__(self, records: Sequence[Record]) -> None:
        fields = [field for record in records for field in record.fields]
        self.records = unmerge_options(records)
        self._max_absorbed = width = max((len(field.absorbers) for field in fields), default=0)
        if width:
            self._sizes = torch.tensor([len(field.options) for field in fields])
            self._targets = torch.tensor([(*f.absorbers, *[-1] * width)[:width] for f in fields])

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
