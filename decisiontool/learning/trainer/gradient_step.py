"""Optimiser steps."""

import math
import time
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from typing import Any, cast

import numpy as np
import torch
from accelerate.utils import set_seed
from torch import Tensor
from torch.nn.utils import clip_grad_norm_

from decisiontool.errors import InputError
from decisiontool.learning import layerwise_lr
from decisiontool.learning.head import Answers, AnyHead, ParameterGroup
from decisiontool.learning.inference import PreparedInputs, get_device
from decisiontool.learning.learner import Batch, Learner, Loss, Reviser, log_probabilities_of
from decisiontool.learning.rows import Rows
from decisiontool.learning.trainer import distributed, resume, schedule
from decisiontool.learning.trainer.auxiliary import AuxiliaryTask
from decisiontool.learning.trainer.checkpoint_selection import make_divergence_error
from decisiontool.learning.trainer.optimiser import AdamW
from decisiontool.profiles import TrainSettings
from decisiontool.schema.channels import ChannelRows
from decisiontool.stats.scores import Ints

_SCALING, _REVISED = "scaling.", "revised."


@dataclass(frozen=True)
class TrainingStep:
    number: int
    batch: Ints
    side_batches: list[Ints]
    learning_rate: float
    begins_epoch: bool


class GradientTrainer:
    def __init__(
        self,
        head: AnyHead,
        learner: Learner,
        rows: Rows,
        train: TrainSettings,
        channels: Sequence[ChannelRows] = (),
    ) -> None:
        self._learner, self._rows, self._train = learner, rows, train
        self._optimiser = AdamW(_unfrozen(head.to(get_device()), train), train.weight_decay)
        self._sides = [AuxiliaryTask(head, each, train) for each in channels]
        self._head, self._predictor = head, PreparedInputs(head, rows.records)
        self._prepared = self._predictor.prepared
        self._lengths = head.lengths(self._prepared)
        self._scaler = torch.GradScaler(get_device().type, enabled=head.precision == torch.float16)

    @property
    def records_per_step(self) -> float:
        records = len(self._rows.records)
        return records / math.ceil(records / self._train.batch_size)

    def time_trial_batch(self) -> float:
        """The seconds that training takes for an average record. The learner sees none of it."""
        order = np.arange(len(self._rows.records))
        lengths = np.ones_like(order) if self._lengths is None else self._lengths
        size = min(len(order), self._train.micro_batch_size or self._train.batch_size)
        middle = np.argsort(lengths, kind="stable")[(len(order) - size) // 2 :][:size]
        began = time.perf_counter()
        answers = self._head.train()(self._prepared, middle)
        total = answers.logits[answers.mask].sum()
        if total.requires_grad:
            total.backward()
        total.item()  # Waits for a GPU to finish.
        seconds = (time.perf_counter() - began) * lengths.mean() / lengths[middle].sum()
        began = time.perf_counter()
        for side in self._sides:
            self._side_backward(side, next(side.batches(0)), 1.0)
        self._optimiser.zero_grad()
        return float(seconds + (time.perf_counter() - began) / self.records_per_step)

    def capture_state(self) -> dict[str, Tensor]:
        scaling = {_SCALING + k: torch.tensor(v) for k, v in self._scaler.state_dict().items()}
        extras = self._rows.feedback.extras if isinstance(self._learner, Reviser) else {}
        revised = {_REVISED + name: column for name, column in extras.items()}
        return resume.capture_state(self._optimiser, get_device()) | scaling | revised

    def restore_state(self, tensors: dict[str, Tensor]) -> None:
        resume.restore_state(tensors, self._optimiser, get_device())
        if scaling := [key for key in tensors if key.startswith(_SCALING)]:
            self._scaler.load_state_dict(
                {key.removeprefix(_SCALING): tensors[key].item() for key in scaling}
            )
        if revised := [key for key in tensors if key.startswith(_REVISED)]:
            self._set_extras({key.removeprefix(_REVISED): tensors[key] for key in revised})

    def _set_extras(self, extras: Mapping[str, Tensor]) -> None:
        self._rows = self._rows.with_feedback(replace(self._rows.feedback, extras=extras))

    def _revise(self, learner: Reviser) -> None:
        logits = torch.from_numpy(self._predictor.logits(self._head))
        answers = Answers(logits, mask=logits > -torch.inf)
        self._set_extras(learner.revise(log_probabilities_of(answers), self._rows))

    def run(self, done: int, steps: int) -> Iterator[tuple[int, dict[str, float], Counter[str]]]:
        """Take the steps after `done`, giving each with its loss, diagnostics and counts."""
        train = self._train
        if not done:
            # Seeded again: loading a backbone and rehearsing draw random numbers, and a warm
            # cache or a quick machine does less of each.
            set_seed(train.seed)
        if distributed.world_size() > 1:
            distributed.broadcast_task(
                {name: each.detach().cpu() for name, each in self.capture_state().items()}
            )
        stream = schedule.iter_batches(
            len(self._rows.records), train.batch_size, train.seed, self._lengths, self._rows.strata
        )
        warmup = schedule.warmup_steps(steps, train)
        per_epoch = math.ceil(len(self._rows.records) / train.batch_size)
        sides = [side.batches(done) for side in self._sides]
        for number, batch in enumerate(islice(stream, done, steps), done + 1):
            rate = train.learning_rate * schedule.learning_rate_factor(
                number - 1, steps, warmup, train.decay
            )
            step = TrainingStep(
                number, batch, list(map(next, sides)), rate, (number - 1) % per_epoch == 0
            )
            distributed.broadcast_task(step)
            yield number, *self.take_step(step)

    def take_step(self, step: TrainingStep) -> tuple[dict[str, float], Counter[str]]:
        """Every process of a team takes it together, and ends with the same weights."""
        if isinstance(self._learner, Reviser) and step.begins_epoch:
            distributed.run_on_all_ranks(partial(self._revise, self._learner))
        if not self._head.training:
            self._head.train()
        figures: defaultdict[str, float] = defaultdict(float)
        counts: Counter[str] = Counter()
        fields = self._rows.layout.counts
        for piece in self._pieces(step.batch):
            share = float(fields[piece].sum() / fields[step.batch].sum())
            answers = distributed.forward_sharded(self._answer, piece)
            loss = distributed.run_on_all_ranks(partial(self._backward, answers, piece, share))
            counts.update(loss.counts)
            for name, value in {"loss": loss.value.item(), **loss.diagnostics}.items():
                figures[name] += value * share
        for side, batch in zip(self._sides, step.side_batches, strict=True):
            with distributed.shard_batch(batch) as own:
                work = partial(self._side_backward, side, own, len(own) / len(batch))
            figures[f"{side.name}_loss"] = sum(distributed.gather_from_ranks(work))
        # A loss that draws can differ between processes, and all must stop if one does.
        distributed.run_on_all_ranks(partial(_check_loss, figures["loss"], step.number))
        self._update(step)
        return figures, counts

    def _pieces(self, batch: Ints) -> list[Ints]:
        size = self._train.micro_batch_size or len(batch)
        return np.array_split(batch, math.ceil(len(batch) / size)) if len(batch) else []

    def _answer(self, records: Ints) -> Answers:
        answers = self._head(self._prepared, records)
        return self._predictor.merges.merge_logits(answers, self._rows.layout.fields(records))

    def _backward(self, answers: Answers, records: Ints, share: float) -> Loss:
        loss = compute_loss(answers, self._learner, self._rows, records)
        if loss.value.requires_grad:  # Not if a frozen head answered all of it.
            self._scaler.scale(loss.value * share).backward()
        return loss

    def _side_backward(self, side: AuxiliaryTask, batch: Ints, share: float) -> float:
        total = 0.0
        for piece in self._pieces(batch):
            loss = side.loss(piece) * (share * len(piece) / len(batch))
            self._scaler.scale(loss * self._train.auxiliary_weight).backward()
            total += loss.item()
        return total

    def _update(self, step: TrainingStep) -> None:
        parameters = self._optimiser.parameters
        distributed.sum_gradients(parameters)
        self._scaler.unscale_(cast(Any, self._optimiser))
        norm = float(clip_grad_norm_(parameters, self._train.gradient_clip))
        if math.isfinite(norm):
            self._optimiser.step(step.learning_rate)
        elif self._scaler.get_scale() <= 1:  # Above that, an overflow only lowers the scale.
            raise make_divergence_error("gradient", norm, step.number)
        self._scaler.update()
        self._optimiser.zero_grad()


def _check_loss(loss: float, step: int) -> None:
    if not math.isfinite(loss):
        raise make_divergence_error("loss", loss, step)


def _unfrozen(head: AnyHead, train: TrainSettings) -> list[ParameterGroup]:
    groups = [
        replace(g, rate=layerwise_lr.compute_layer_rate(g, train.layer_rates))
        for g in head.parameter_groups()
    ]
    for group in groups:
        for parameter in group.parameters:
            parameter.requires_grad_(group.rate > 0)
    if not any(group.rate > 0 for group in groups):
        raise InputError("The profile's rates are all 0, so there is nothing to train.")
    return [group for group in groups if group.rate > 0]


def compute_loss(answers: Answers, learner: Learner, rows: Rows, records: Ints) -> Loss:
    fields = torch.from_numpy(rows.layout.fields(records))
    width = answers.logits.shape[1]

    def for_batch(column: Tensor) -> Tensor:
        taken = column[fields] if column.ndim == 1 else column[fields, :width]
        return taken.to(answers.logits.device)

    feedback = rows.feedback.map(for_batch)
    return learner.loss(log_probabilities_of(answers, feedback.separate), Batch(feedback, answers))
