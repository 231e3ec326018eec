"""Lets a torch head answer wherever a `Scorer` does."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
import torch

from decisiontool.events import Progress
from decisiontool.learning import inference
from decisiontool.learning.head import AnyHead, check_support, records_for
from decisiontool.learning.inference import use_torch
from decisiontool_runtime.arrays import FieldLogits, Floats, Matrix
from decisiontool_runtime.engine.text_encoder import DeviceUsage
from decisiontool_runtime.heads.predictor import ScorerPredictor
from decisiontool_runtime.heads.scorer import Scorer
from decisiontool_runtime.heads.support import Fit, Support
from decisiontool_runtime.schema.records import Content, Record

_STATES_PER_BATCH = 256

Infer = Callable[[AnyHead, Sequence[Record]], FieldLogits]


class TorchScorer(Scorer):
    def __init__(self, head: AnyHead, infer: Infer = inference.run_inference) -> None:
        """`infer` runs the forward pass. A sweep passes one that runs on a cluster."""
        self.head, self._infer, self.name = head, infer, head.name

    @property
    def supports(self) -> Support:
        return self.head.supports

    @property
    def separate(self) -> bool:
        return self.head.separate

    @property
    def calibration_status(self) -> str:
        return self.head.calibration_status

    @property
    def channels(self) -> Mapping[str, tuple[str, ...]]:
        return self.head.channels

    def parts(self, records: Sequence[Record]) -> list[tuple[Scorer, Sequence[Record]]]:
        return [(TorchScorer(part), subset) for part, subset in self.head.parts(records)]

    def check(self, records: Sequence[Record]) -> None:
        with use_torch():
            check_support(self.head, records)

    def fits(self, records: Sequence[Record]) -> list[Fit]:
        with use_torch():
            return self.head.fits(records_for(self.head, records))

    def score(self, records: Sequence[Record]) -> FieldLogits:
        return self._infer(self.head, records)

    def embed(self, records: Sequence[Record]) -> Matrix:
        with use_torch():
            features = self.head.features(records)
        return super().embed(records) if features is None else features.cpu().numpy()

    def confidence(self, top_probability: Floats) -> Floats:
        return self.head.confidence(top_probability)

    def without_fold(self, fold: int) -> Scorer:
        return TorchScorer(self.head.without_fold(fold), self._infer)

    def score_auxiliary(self, states: Sequence[Content]) -> dict[str, Floats]:
        tables = {name: np.empty((len(states), len(x))) for name, x in self.channels.items()}
        for start in range(0, len(states) if tables else 0, _STATES_PER_BATCH):
            batch = slice(start, start + _STATES_PER_BATCH)
            with use_torch(), torch.no_grad():
                self.head.to(inference.get_device()).eval()
                for name, logits in self.head.auxiliary(states[batch]).items():
                    tables[name][batch] = logits.cpu().double().numpy()
            done = min(batch.stop, len(states))
            self.head.resources.on_event(Progress("Reading", done, len(states)))
        return tables

    def measure_device(self) -> DeviceUsage:
        return inference.measure_device()


def make_torch_predictor(head: AnyHead, infer: Infer = inference.run_inference) -> ScorerPredictor:
    return ScorerPredictor(TorchScorer(head, infer))
