"""The `Predictor` for a torch head."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
import torch

from decisiontool.events import Progress
from decisiontool.learning.head import AnyHead, check_support, records_for
from decisiontool.learning.inference import get_device, run_inference
from decisiontool.learning.predictions import Predictions
from decisiontool.learning.predictor import NO_FOLD, DeviceUsage, Fit, Support
from decisiontool.learning.rows import Layout
from decisiontool.learning.wrappers.calibration import CalibratedHead
from decisiontool.learning.wrappers.ensemble import select_member
from decisiontool.learning.wrappers.stacked import StackedHead
from decisiontool.schema.records import Content, Record
from decisiontool.stats.scores import FieldLogits, Floats, Ints

_STATES_PER_BATCH = 256


class TorchPredictor:
    """Adapts a `Head` to `Predictor`, which documents the methods."""

    def __init__(
        self,
        head: AnyHead,
        infer: Callable[[AnyHead, Sequence[Record]], FieldLogits] = run_inference,
    ) -> None:
        """`infer` runs the forward pass. A sweep passes one that runs on a cluster."""
        self._head, self._infer, self.on_event = head, infer, head.resources.on_event

    @property
    def supports(self) -> Support:
        return self._head.supports

    @property
    def calibration_status(self) -> str:
        return self._head.calibration_status

    @property
    def channels(self) -> Mapping[str, tuple[str, ...]]:
        return self._head.channels

    def check(self, records: Sequence[Record]) -> None:
        check_support(self._head, records)

    def reads_all(self, records: Sequence[Record]) -> bool:
        return all(part.supports.any_length for part, _ in self._head.parts(records))

    def fits(self, records: Sequence[Record]) -> list[Fit]:
        return self._head.fits(records_for(self._head, records))

    def predict(self, records: Sequence[Record], folds: Ints | None = None) -> Predictions:
        head, fields = self._head, [field for record in records for field in record.fields]
        logits, defer = (
            self._infer(head, records) if folds is None else self._infer_by_fold(records, folds)
        )
        separate = np.array([field.kind == "choice" for field in fields]) if head.separate else None
        return Predictions.from_logits(fields, logits, defer, separate, head.confidence)

    def _infer_by_fold(self, records: Sequence[Record], folds: Ints) -> FieldLogits:
        owners = Layout(records).records
        width = max(len(field.options) for record in records for field in record.fields)
        logits = np.full((len(folds), width), -np.inf, dtype=np.float32)
        defer = np.empty(len(folds), dtype=np.float32)
        for number in np.unique(folds).tolist():
            wanted = np.unique(owners[in_fold := folds == number])
            member = self._head if number == NO_FOLD else select_fold_head(self._head, number)
            answered = self._infer(member, [records[i] for i in wanted])
            own = in_fold[np.isin(owners, wanted)]
            logits[in_fold, : answered.logits.shape[1]] = answered.logits[own]
            defer[in_fold] = answered.defer[own]
        return FieldLogits(logits, defer)

    @torch.no_grad()
    def predict_auxiliary(self, states: Sequence[Content]) -> dict[str, Floats]:
        found = {name: np.empty((len(states), len(own))) for name, own in self.channels.items()}
        self._head.to(get_device()).eval()
        for start in range(0, len(states) if found else 0, _STATES_PER_BATCH):
            part = slice(start, start + _STATES_PER_BATCH)
            for name, logits in self._head.auxiliary(states[part]).items():
                found[name][part] = logits.cpu().double().sigmoid().numpy()
            self.on_event(Progress("Reading", min(part.stop, len(states)), len(states)))
        return found

    def measure_device(self) -> DeviceUsage:
        device = get_device().type
        peak = torch.cuda.max_memory_allocated() / 1e6 if device == "cuda" else None
        return DeviceUsage(device, torch.get_num_threads(), peak)


def select_fold_head(head: AnyHead, number: int) -> AnyHead:
    """Return the head as it was trained without this fold."""
    if isinstance(head, CalibratedHead):
        return CalibratedHead(head.settings, head.resources, select_fold_head(head.inner, number))
    if isinstance(head, StackedHead):
        return head.without_fold(number)
    return select_member(head, number)
