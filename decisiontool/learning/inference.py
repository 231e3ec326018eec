"""The one path from a head and records to logits."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from accelerate import PartialState

from decisiontool.events import OnEvent, Progress, ignore_event
from decisiontool.learning.head import AnyHead, check_support, records_for
from decisiontool.learning.merged_options import OptionMerger
from decisiontool.learning.rows import Layout
from decisiontool.schema.records import Record
from decisiontool.stats.scores import FieldLogits, Ints, Logits

_RECORDS_PER_BATCH = 1024
_TOKENS_PER_BATCH = 2048


def get_device() -> torch.device:
    """CUDA or MPS where there is one, and otherwise the CPU."""
    return torch.device(PartialState().device)


class PreparedInputs:
    """Records prepared once, for a head that may answer them many times while it trains."""

    def __init__(self, head: AnyHead, records: Sequence[Record], *, widen: bool = True) -> None:
        self.merges = OptionMerger(records_for(head, records), widen=widen)
        check_support(head, self.merges.records)
        self.prepared: Any = head.prepare(self.merges.records)
        self.layout = Layout(records)
        self.width = max(len(f.options) for record in records for f in record.fields)
        lengths = head.lengths(self.prepared)
        self.batches = (
            np.array_split(np.arange(len(records)), -(-len(records) // _RECORDS_PER_BATCH))
            if lengths is None
            else batch_by_length(lengths, _TOKENS_PER_BATCH)
        )

    def logits(self, head: AnyHead) -> Logits:
        return self.answer(head).logits

    @torch.no_grad()
    def answer(self, head: AnyHead, on_event: OnEvent = ignore_event) -> FieldLogits:
        head.eval()
        logits = np.full((self.layout.counts.sum(), self.width), -np.inf, dtype=np.float32)
        defer, done = np.full(len(logits), -np.inf, dtype=np.float32), 0
        for batch in self.batches:
            fields = self.layout.fields(batch)
            answers = self.merges.merge_logits(head(self.prepared, batch), fields)
            values = answers.logits.float().masked_fill(~answers.mask, -torch.inf)[:, : self.width]
            logits[fields, : values.shape[1]] = values.cpu().numpy()
            if answers.defer is not None:
                defer[fields] = answers.defer.float().cpu().numpy()
            done += len(batch)
            on_event(Progress("Answering", done, len(self.layout.counts)))
        return FieldLogits(logits, defer)


@contextmanager
def fixed_seed(seed: int) -> Iterator[None]:
    """Seed torch inside the block, and restore the CPU's random state afterwards."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        yield


def run_inference(head: AnyHead, records: Sequence[Record]) -> FieldLogits:
    inputs = PreparedInputs(head, records)
    # Even with nothing to move, `to` takes a sixth of a request's time.
    if get_device().type != "cpu":
        head.to(get_device())
    return inputs.answer(head, head.resources.on_event)


def predict_logits(head: AnyHead, records: Sequence[Record]) -> Logits:
    return run_inference(head, records).logits


def batch_by_length(lengths: Ints, budget: int) -> list[Ints]:
    """Positions grouped so that little is padding, and a padded batch stays within `budget`."""
    order = np.argsort(-lengths, kind="stable")
    batches, start = [], 0
    while start < len(order):
        size = max(1, budget // max(1, int(lengths[order[start]])))
        batches.append(order[start : start + size])
        start += size
    return batches
