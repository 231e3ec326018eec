"""Auxiliary heads: their share of a training step, and their answers."""

from collections.abc import Iterator, Sequence
from itertools import islice

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits

from decisiontool.events import Progress
from decisiontool.learning.head import AnyHead
from decisiontool.learning.inference import get_device
from decisiontool.learning.trainer import schedule
from decisiontool.profiles import TrainSettings
from decisiontool.schema.channels import ChannelRows
from decisiontool.schema.records import Content
from decisiontool.stats.scores import Floats, Ints

_STATES_PER_BATCH = 256


class AuxiliaryTask:
    """One channel's labelled texts, which are drawn beside the decision's rows at every step."""

    def __init__(self, head: AnyHead, rows: ChannelRows, train: TrainSettings) -> None:
        self.name, self._head, self._texts, self._train = rows.name, head, rows.texts, train
        self._targets = torch.from_numpy(rows.targets(head.channels[rows.name])).float()

    def batches(self, done: int) -> Iterator[Ints]:
        lengths, train = np.array(list(map(len, self._texts))), self._train
        stream = schedule.iter_batches(len(lengths), train.batch_size, train.seed, lengths)
        return islice(stream, done, None)

    def loss(self, batch: Ints) -> Tensor:
        """Binary cross-entropy, averaged over each text's known labels and then over the texts."""
        logits = self._head.auxiliary([self._texts[i] for i in batch])[self.name].float()
        targets = self._targets[batch].to(logits.device)
        known = ~targets.isnan()
        losses = binary_cross_entropy_with_logits(logits, targets.nan_to_num(), reduction="none")
        return ((losses * known).sum(dim=1) / known.sum(dim=1)).mean()


@torch.no_grad()
def predict_auxiliary(head: AnyHead, states: Sequence[Content]) -> dict[str, Floats]:
    """By channel, [states, labels] probabilities."""
    found = {name: np.empty((len(states), len(labels))) for name, labels in head.channels.items()}
    head.to(get_device()).eval()
    for start in range(0, len(states) if found else 0, _STATES_PER_BATCH):
        part = slice(start, start + _STATES_PER_BATCH)
        for name, logits in head.auxiliary(states[part]).items():
            found[name][part] = logits.cpu().double().sigmoid().numpy()
        head.resources.on_event(Progress("Reading", min(part.stop, len(states)), len(states)))
    return found
