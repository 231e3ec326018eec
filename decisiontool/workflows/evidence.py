"""Heads side by side, on logged outcomes that none of them trained on."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from decisiontool import flips
from decisiontool.profiles import Profile
from decisiontool.stats import bootstrap, off_policy
from decisiontool.stats.bootstrap import Estimate
from decisiontool.stats.outcomes import log_likelihoods
from decisiontool.stats.replay import Replay
from decisiontool.stats.scores import Floats
from decisiontool.stats.verdicts import Verdict, verdict_of
from decisiontool.workflows import flipped, heads, naming, unseen
from decisiontool.workflows.context import Context
from decisiontool.workflows.flipped import Flips
from decisiontool.workflows.unseen import Exposure, History, Replayed
from decisiontool_store.runs import Run

# With fewer, intervals are too narrow to give a verdict.
_FEWEST_RECORDS = 20


@dataclass(frozen=True)
class Entrant:
    """One head on the shared rows."""

    likelihoods: Floats
    replay: Replay
    also_tuned: int

    @property
    def criterion(self) -> float:
        return self.replay.mean(self.likelihoods)


@dataclass(frozen=True)
class Duel:
    gain: Estimate
    """In the log-likelihood of an outcome."""
    accuracy_gain: Estimate
    verdict: Verdict
    decided_by: Literal["accuracy", "likelihood"] | None


class Court:
    """Has each head answer once. All are heard through one channel, or scores wouldn't compare."""

    def __init__(
        self,
        context: Context,
        history: History,
        flip_rate: flips.Given | None,
        parties: Sequence[Run | None],
    ) -> None:
        """Rates that heads were made with count only if all agree: none may set its own terms."""
        stated = [flipped.stated(context, r) for r in parties if r and r.kind != naming.START]
        agreed = stated[0] if stated and stated.count(stated[0]) == len(stated) else flips.AUTO
        self._context, self.history = context, history
        self._given = agreed if flip_rate is None else flip_rate
        self._answers: dict[str, Replayed] = {}
        self.flips: Flips | None = None

    def answers_of(self, run: Run) -> Replayed | None:
        """On the rows that it was last heard on."""
        return self._answers.get(run.run_id)

    def hear(self, entrants: Sequence[Run | Profile]) -> list[Entrant]:
        """Empty if they have no unseen row in common."""
        runs = [each if isinstance(each, Run) else None for each in entrants]
        exposures = [Exposure.of(self._context, run) for run in runs]
        rows = self.history.rows
        for exposure in exposures:
            rows = exposure.unseen(rows)
        if not rows:
            return []
        shared, answers = {row.seq for row in rows}, []
        for head, run, exposure in zip(entrants, runs, exposures, strict=True):
            key = run.run_id if run else ""
            if key not in self._answers or not shared <= {r.seq for r in self._answers[key].rows}:
                if run is not None and key not in self._answers:
                    log = self.history.log
                    unseen.warn_if_flattered(self._context, log, run, rows, "this comparison")
                model = heads.load_or_start(self._context, head, log=self.history.log)
                self._answers[key] = unseen.replay(model, self.history.catalogue, rows, exposure)
            answers.append(self._answers[key])
        for each in answers:  # A head may defer what another reads.
            shared &= {row.seq for row in each.rows}
        if not shared:
            return []
        if self.flips is None:
            by_luck = any(each.separate is not None for each in answers)
            given = 0.0 if by_luck and self._given == flips.AUTO else self._given
            self.flips = flipped.resolve(
                self._context, given, self.history, entrants[0], answers[0]
            )
        channel, heard = self.flips.channel, []
        only_one = all(each.separate is None for each in answers)
        for each, exposure in zip(answers, exposures, strict=True):
            own = each.only(shared)
            one_right = only_one and own.against_one_right is None
            heard.append(
                Entrant(
                    log_likelihoods(own.logits, own.logged.observed, channel),
                    Replay.of(own.logits, own.logged, channel, one_right=one_right),
                    len(shared & exposure.tuned),
                )
            )
        return heard


def duel(first: Entrant, second: Entrant) -> Duel:
    """The verdict on `first`. Accuracy decides where it can.

    It seldom can between close heads, since only rows on which they differ count. The likelihood
    uses every row and needs no propensity, but it also rewards mere calibration.
    """
    rows = first.replay
    record = np.unique(rows.record, return_inverse=True)[1]
    gain = bootstrap.mean(first.likelihoods - second.likelihoods, rows.weight, record)
    accuracy = off_policy.difference(first.replay, second.replay)
    if record.max() + 1 < _FEWEST_RECORDS:
        return Duel(gain, accuracy, "unresolved", None)
    if (verdict := verdict_of(accuracy)) != "unresolved":
        return Duel(gain, accuracy, verdict, "accuracy")
    verdict = verdict_of(gain)
    return Duel(gain, accuracy, verdict, None if verdict == "unresolved" else "likelihood")
