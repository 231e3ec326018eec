"""Implements `Predictor` for a torch head."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
import torch

from decisiontool.events import Progress
from decisiontool.learning.head import AnyHead, check_support, records_for
from decisiontool.learning.inference import get_device, run_inference
from decisiontool.learning.wrappers.base import select_fold_head
from decisiontool_runtime.arrays import FieldLogits, Floats, Ints
from decisiontool_runtime.heads.predictions import Predictions
from decisiontool_runtime.heads.predictor import NO_FOLD, DeviceUsage
from decisiontool_runtime.heads.support import Fit, Support
from decisiontool_runtime.schema.layout import Layout
from decisiontool_runtime.schema.records import Content, Record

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
        logits, defer, familiarity = (
            self._infer(head, records) if folds is None else self._infer_by_fold(records, folds)
        )
        separate = np.array([field.kind == "choice" for field in fields]) if head.separate else None
        return Predictions.from_logits(
            fields, logits, defer, separate, head.confidence, familiarity
        )

    def _infer_by_fold(self, records: Sequence[Record], folds: Ints) -> FieldLogits:
        owners = Layout(records).records
        width = max(len(field.options) for record in records for field in record.fields)
        logits = np.full((len(folds), width), -np.inf, dtype=np.float32)
        defer, familiarity = np.empty(len(folds), dtype=np.float32), np.empty(len(folds))
        for fold in np.unique(folds).tolist():
            indices = np.unique(owners[in_fold := folds == fold])
            member = self._head if fold == NO_FOLD else select_fold_head(self._head, fold)
            result = self._infer(member, [records[i] for i in indices])
            selected = in_fold[np.isin(owners, indices)]
            logits[in_fold, : result.logits.shape[1]] = result.logits[selected]
            defer[in_fold] = result.defer[selected]
            familiarity[in_fold] = result.familiarity[selected]
        return FieldLogits(logits, defer, familiarity)

    @torch.no_grad()
    def predict_auxiliary(self, states: Sequence[Content]) -> dict[str, Floats]:
        tables = {
            name: np.empty((len(states), len(labels))) for name, labels in self.channels.items()
        }
        self._head.to(get_device()).eval()
        for start in range(0, len(states) if tables else 0, _STATES_PER_BATCH):
            batch = slice(start, start + _STATES_PER_BATCH)
            for name, logits in self._head.auxiliary(states[batch]).items():
                tables[name][batch] = logits.cpu().double().sigmoid().numpy()
            self.on_event(Progress("Reading", min(batch.stop, len(states)), len(states)))
        return tables

    def measure_device(self) -> DeviceUsage:
        device = get_device().type
        peak = torch.cuda.max_memory_allocated() / 1e6 if device == "cuda" else None
        return DeviceUsage(device, torch.get_num_threads(), peak)
