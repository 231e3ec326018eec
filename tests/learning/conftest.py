from typing import ClassVar

import pytest
import torch

from decisiontool import registry
from decisiontool.learning.learner import Loss, Need, Reviser
from decisiontool_plugins.learners.caps import CapsLog


@pytest.fixture
def reviser(monkeypatch):
    """Replaces caps-log with a learner that also trains towards the head's sharpened answers."""

    class SelfTraining(CapsLog, Reviser):
        needs = frozenset({Need.FEATURES})
        revised: ClassVar[list] = []
        epochs_seen: ClassVar[set] = set()

        def revise(self, log_probabilities, rows):
            self.revised.append((log_probabilities, rows))
            epoch = torch.full([len(rows)], len(self.revised))
            return {"target": (2 * log_probabilities).softmax(dim=1), "epoch": epoch}

        def loss(self, log_probabilities, batch):
            extras = batch.feedback.extras
            self.epochs_seen.update(extras["epoch"].tolist())
            by_target = -batch.mean((extras["target"] * log_probabilities).sum(dim=1))
            return Loss(super().loss(log_probabilities, batch).value + 0.1 * by_target)

    real = registry.load
    monkeypatch.setattr(
        registry,
        "load",
        lambda kind, name: SelfTraining if name == "caps-log" else real(kind, name),
    )
    return SelfTraining
