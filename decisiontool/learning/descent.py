"""Optimiser steps."""

import math
from collections import defaultdict
from collections.abc import Iterator
from itertools import islice

import numpy as np
import torch
from accelerate import Accelerator
from accelerate.utils import set_seed
from torch import Tensor

from decisiontool.errors import InputError
from decisiontool.learning import resume, schedule
from decisiontool.learning.head import Answers, AnyHead
from decisiontool.learning.learner import Batch, Learner, Loss, log_probabilities_of
from decisiontool.learning.rows import Rows
from decisiontool.learning.selection import diverged
from decisiontool.profiles import TrainSettings
from decisiontool.stats.scores import Ints


class Descent:
    def __init__(
        self,
        accelerator: Accelerator,
        head: AnyHead,
        learner: Learner,
        rows: Rows,
        train: TrainSettings,
    ) -> None:
        self._accelerator, self._learner, self._rows, self._train = (
            accelerator,
            learner,
            rows,
            train,
        )
        self._prepared = head.prepare(rows.records)
        self._lengths = head.lengths(self._prepared)
        self._groups = [group for group in head.parameter_groups() if group.rate > 0]
        if not self._groups:
            raise InputError("The profile's rates are all 0, so there is nothing to train.")
        optimizer = torch.optim.AdamW(
            [{"params": group.parameters} for group in self._groups],
            weight_decay=train.weight_decay,
            fused=accelerator.device.type in ("cpu", "cuda"),
        )
        self._model, self._optimizer = accelerator.prepare(head, optimizer)
        # Seeded again, since loading a backbone draws random numbers and a warm cache skips that.
        set_seed(train.seed)

    def capture(self) -> dict[str, Tensor]:
        return resume.capture(self._optimizer, self._accelerator.device)

    def restore(self, tensors: dict[str, Tensor]) -> None:
        resume.restore(tensors, self._optimizer, self._accelerator.device)

    def run(self, done: int, steps: int) -> Iterator[tuple[int, dict[str, float]]]:
        """Take the steps after `done`, giving each with its loss and the learner's diagnostics."""
        train = self._train
        parameters = [parameter for group in self._groups for parameter in group.parameters]
        stream = schedule.batches(
            len(self._rows.records), train.batch_size, train.seed, self._lengths
        )
        for step, batch in enumerate(islice(stream, done, steps), done + 1):
            figures = self._backward(batch)
            norm = float(self._accelerator.clip_grad_norm_(parameters, train.gradient_clip))
            for what, value in (("loss", figures["loss"]), ("gradient", norm)):
                if not math.isfinite(value):
                    raise diverged(what, value, step)
            factor = schedule.rate_factor(step - 1, steps, train.warmup_steps)
            for options, group in zip(self._optimizer.param_groups, self._groups, strict=True):
                options["lr"] = group.rate * train.learning_rate * factor
            self._optimizer.step()
            self._model.zero_grad()
            yield step, figures

    def _backward(self, batch: Ints) -> dict[str, float]:
        if not self._model.training:
            self._model.train()
        figures: defaultdict[str, float] = defaultdict(float)
        counts = self._rows.layout.counts
        pieces = math.ceil(len(batch) / (self._train.micro_batch_size or len(batch)))
        for piece in np.array_split(batch, pieces):
            loss = loss_of(self._model(self._prepared, piece), self._learner, self._rows, piece)
            share = float(counts[piece].sum() / counts[batch].sum())
            self._accelerator.backward(loss.value * share)
            for name, value in {"loss": loss.value.item(), **loss.diagnostics}.items():
                figures[name] += value * share
        return figures


def loss_of(answers: Answers, learner: Learner, rows: Rows, records: Ints) -> Loss:
    fields = torch.from_numpy(rows.layout.fields(records))
    width = answers.logits.shape[1]

    def for_batch(column: Tensor) -> Tensor:
        taken = column[fields] if column.ndim == 1 else column[fields, :width]
        return taken.to(answers.logits.device)

    return learner.loss(log_probabilities_of(answers), Batch(rows.feedback.map(for_batch), answers))
