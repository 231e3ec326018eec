"""Supplies the batches and the loss of an auxiliary channel during training."""

from collections.abc import Iterator
from itertools import islice

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from decisiontool.learning.head import AnyHead
from decisiontool.learning.trainer import schedule
from decisiontool.profiles import TrainSettings
from decisiontool.schema.channels import ChannelRows
from decisiontool_runtime.arrays import Ints


class AuxiliaryTask:
    """One channel's labelled texts. Each training step takes a batch of them beside its rows."""

    def __init__(self, head: AnyHead, rows: ChannelRows, train: TrainSettings) -> None:
        self.name, self._head, self._texts, self._train = rows.name, head, rows.texts, train
        self._targets = torch.from_numpy(rows.targets(head.channels[rows.name])).float()

    def batches(self, done: int) -> Iterator[Ints]:
        """Return an endless stream of batches of text indices, skipping the first `done`."""
        lengths, train = np.array(list(map(len, self._texts))), self._train
        stream = schedule.iter_batches(len(lengths), train.batch_size, train.seed, lengths)
        return islice(stream, done, None)

    def loss(self, batch: Ints) -> Tensor:
        """Return the binary cross-entropy, averaged over known labels and then over texts."""
        logits = self._head.auxiliary([self._texts[i] for i in batch])[self.name].float()
        targets = self._targets[batch].to(logits.device)
        known = ~targets.isnan()
        losses = binary_cross_entropy_with_logits(logits, targets.nan_to_num(), reduction="none")
        return ((losses * known).sum(dim=1) / known.sum(dim=1)).mean()
