"""Takes the optimiser steps of gradient training, in one process or several."""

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
from decisiontool.learning.head import Answers, AnyHead, ParameterGroup
from decisiontool.learning.inference import PreparedInputs, get_device, wrap_logits
from decisiontool.learning.layerwise_lr import compute_layer_rate
from decisiontool.learning.learner import Batch, Learner, Loss, Reviser, log_probabilities_of
from decisiontool.learning.rows import Rows
from decisiontool.learning.trainer import distributed, schedule
from decisiontool.learning.trainer.auxiliary import AuxiliaryTask
from decisiontool.learning.trainer.checkpoint_selection import check_finite
from decisiontool.learning.trainer.optimiser import AdamW
from decisiontool.profiles import TrainSettings
from decisiontool.schema.channels import ChannelRows
from decisiontool_runtime.arrays import Ints

# These prefix the names of tensors in a snapshot.
_RANDOM, _SCALING, _REVISED = "random.", "scaling.", "revised."


@dataclass(frozen=True)
class TrainingStep:
    """The inputs of one step, which rank 0 sends to the other ranks. `number` starts at 1."""

    number: int
    batch: Ints
    auxiliary_batches: list[Ints]
    learning_rate: float
    begins_epoch: bool


class GradientTrainer:
    """Updates a head in place to minimise a learner's loss on the training rows."""

    def __init__(
        self,
        head: AnyHead,
        learner: Learner,
        rows: Rows,
        train: TrainSettings,
        channels: Sequence[ChannelRows] = (),
    ) -> None:
        self._learner, self._rows, self._train = learner, rows, train
        self._optimiser = AdamW(_unfreeze(head.to(get_device()), train), train.weight_decay)
        self._tasks = [AuxiliaryTask(head, channel, train) for channel in channels]
        self._head, self._inputs = head, PreparedInputs(head, rows.records)
        self._lengths = head.lengths(self._inputs.prepared)
        self._scaler = torch.GradScaler(get_device().type, enabled=head.precision == torch.float16)

    @property
    def records_per_step(self) -> float:
        records = len(self._rows.records)
        return records / math.ceil(records / self._train.batch_size)

    def time_trial_batch(self) -> float:
        """Return the seconds of training per average record, without changing head or learner."""
        order = np.arange(len(self._rows.records))
        lengths = np.ones_like(order) if self._lengths is None else self._lengths
        size = min(len(order), self._train.micro_batch_size or self._train.batch_size)
        typical = np.argsort(lengths, kind="stable")[(len(order) - size) // 2 :][:size]
        start = time.perf_counter()
        answers = self._head.train()(self._inputs.prepared, typical)
        total = answers.logits[answers.mask].sum()
        if total.requires_grad:
            total.backward()
        total.item()  # Waits for a GPU to finish.
        seconds = (time.perf_counter() - start) * lengths.mean() / lengths[typical].sum()
        start = time.perf_counter()
        for task in self._tasks:
            self._backward_auxiliary(task, next(task.batches(0)), 1.0)
        self._optimiser.zero_grad()
        return float(seconds + (time.perf_counter() - start) / self.records_per_step)

    def capture_state(self) -> dict[str, Tensor]:
        """Return the trained weights, and all other state that the next step depends on."""
        state = self._optimiser.capture_state()
        state |= {_RANDOM + name: rng.get_rng_state() for name, rng in _get_generators().items()}
        state |= {_SCALING + k: torch.tensor(v) for k, v in self._scaler.state_dict().items()}
        if isinstance(self._learner, Reviser):
            state |= {_REVISED + k: v for k, v in self._rows.feedback.extras.items()}
        return state

    def restore_state(self, state: dict[str, Tensor]) -> None:
        def select(prefix: str) -> dict[str, Tensor]:
            return {k.removeprefix(prefix): v for k, v in state.items() if k.startswith(prefix)}

        self._optimiser.restore_state(state)
        for name, generator in _get_generators().items():
            if _RANDOM + name in state:
                generator.set_rng_state(state[_RANDOM + name])
        if scaling := select(_SCALING):
            self._scaler.load_state_dict({name: value.item() for name, value in scaling.items()})
        if extras := select(_REVISED):
            self._set_extras(extras)

    def _set_extras(self, extras: Mapping[str, Tensor]) -> None:
        self._rows = self._rows.with_feedback(replace(self._rows.feedback, extras=extras))

    def _revise(self, learner: Reviser) -> None:
        answers = wrap_logits(self._inputs.answer(self._head).logits)
        self._set_extras(learner.revise(log_probabilities_of(answers), self._rows))

    def run(self, done: int, steps: int) -> Iterator[tuple[int, dict[str, float], Counter[str]]]:
        """Take the steps after `done`, and yield each one's number, figures and counts.

        The figures are the loss and the learner's diagnostics.
        """
        train = self._train
        if not done:
            # Seed again, because loading a backbone and timing trial batches draw a number of
            # random values that depends on the cache and on the machine's speed.
            set_seed(train.seed)
        if distributed.world_size() > 1:
            state = self.capture_state()
            distributed.broadcast_task({name: t.detach().cpu() for name, t in state.items()})
        stream = schedule.iter_batches(
            len(self._rows.records), train.batch_size, train.seed, self._lengths, self._rows.strata
        )
        warmup = schedule.warmup_steps(steps, train)
        per_epoch = math.ceil(len(self._rows.records) / train.batch_size)
        streams = [task.batches(done) for task in self._tasks]
        for number, batch in enumerate(islice(stream, done, steps), done + 1):
            factor = schedule.learning_rate_factor(number - 1, steps, warmup, train.decay)
            rate, begins_epoch = train.learning_rate * factor, (number - 1) % per_epoch == 0
            step = TrainingStep(number, batch, list(map(next, streams)), rate, begins_epoch)
            distributed.broadcast_task(step)
            yield number, *self.take_step(step)

    def take_step(self, step: TrainingStep) -> tuple[dict[str, float], Counter[str]]:
        """Take one step. All ranks call this together, and end with the same weights."""
        if isinstance(self._learner, Reviser) and step.begins_epoch:
            distributed.run_on_all_ranks(partial(self._revise, self._learner))
        if not self._head.training:
            self._head.train()
        figures: defaultdict[str, float] = defaultdict(float)
        counts: Counter[str] = Counter()
        fields = self._rows.layout.counts
        for micro in self._split_batch(step.batch):
            share = float(fields[micro].sum() / fields[step.batch].sum())
            answers = distributed.forward_sharded(self._answer, micro)
            loss = distributed.run_on_all_ranks(partial(self._backward, answers, micro, share))
            counts.update(loss.counts)
            for name, value in {"loss": loss.value.item(), **loss.diagnostics}.items():
                figures[name] += value * share
        for task, batch in zip(self._tasks, step.auxiliary_batches, strict=True):
            with distributed.shard_batch(batch) as shard:
                work = partial(self._backward_auxiliary, task, shard, len(shard) / len(batch))
            figures[f"{task.name}_loss"] = sum(distributed.gather_from_ranks(work))
        # A loss that samples can differ between ranks, and all must stop if one diverges.
        distributed.run_on_all_ranks(partial(check_finite, "loss", figures["loss"], step.number))
        self._update(step)
        return figures, counts

    def _split_batch(self, batch: Ints) -> list[Ints]:
        """Split a batch into micro-batches, whose gradients are accumulated."""
        size = self._train.micro_batch_size or len(batch)
        return np.array_split(batch, math.ceil(len(batch) / size)) if len(batch) else []

    def _answer(self, records: Ints) -> Answers:
        answers = self._head(self._inputs.prepared, records)
        return self._inputs.merger.merge_logits(answers, self._rows.layout.fields(records))

    def _backward(self, answers: Answers, records: Ints, share: float) -> Loss:
        loss = compute_loss(answers, self._learner, self._rows, records)
        if loss.value.requires_grad:  # A frozen head may have answered the whole batch.
            self._scaler.scale(loss.value * share).backward()
        return loss

    def _backward_auxiliary(self, task: AuxiliaryTask, batch: Ints, share: float) -> float:
        total = 0.0
        for micro_batch in self._split_batch(batch):
            loss = task.loss(micro_batch) * (share * len(micro_batch) / len(batch))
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
        elif self._scaler.get_scale() <= 1:  # At a higher scale, the scaler just lowers it.
            check_finite("gradient", norm, step.number)
        self._scaler.update()
        self._optimiser.zero_grad()


def _get_generators() -> dict[str, Any]:
    """Return the torch modules that hold the random state of the CPU and of the device."""
    device = get_device().type
    return {"cpu": torch} if device == "cpu" else {"cpu": torch, "device": getattr(torch, device)}


def _unfreeze(head: AnyHead, train: TrainSettings) -> list[ParameterGroup]:
    """Unfreeze and return the groups with a positive rate, and freeze the other groups."""
    groups = [
        replace(g, rate=compute_layer_rate(g, train.layer_rates)) for g in head.parameter_groups()
    ]
    for group in groups:
        for parameter in group.parameters:
            parameter.requires_grad_(group.rate > 0)
    if not any(group.rate > 0 for group in groups):
        raise InputError("The profile's rates are all 0, so there is nothing to train.")
    return [group for group in groups if group.rate > 0]


def compute_loss(answers: Answers, learner: Learner, rows: Rows, records: Ints) -> Loss:
    """Return the learner's loss, given the head's answers to the records at these indices."""
    fields = torch.from_numpy(rows.layout.fields(records))
    width = answers.logits.shape[1]

    def select(column: Tensor) -> Tensor:
        taken = column[fields] if column.ndim == 1 else column[fields, :width]
        return taken.to(answers.logits.device)

    feedback = rows.feedback.map(select)
    return learner.loss(log_probabilities_of(answers, feedback.separate), Batch(feedback, answers))
