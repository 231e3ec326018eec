"""The simulated world: a head acts on labelled rows, and may be retrained between rounds."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from decisiontool.profiles import Profile
from decisiontool.stats.exploration import Rule
from decisiontool.workflows import heads, train
from decisiontool.workflows.catalogue import Catalogue
from decisiontool.workflows.context import Context, note, reading, writing
from decisiontool_store import counts, interactions, logs, outcomes, runs
from decisiontool_store.gold import Gold
from decisiontool_store.runs import Run

# Each kind of draw has its own stream, so that changing n or the flip rate changes no other draw.
SHUFFLE, OPTIONS, _ACTIONS, _FLIPS = range(4)


@dataclass(frozen=True)
class Round:
    round: int
    interactions: int
    errors: int
    """Wrong actions, whatever was logged."""
    run: str
    """The head that was trained after it."""


@dataclass(frozen=True)
class Deployment:
    rows: Sequence[Gold]
    rounds: int
    rule: Rule
    flip: tuple[float, float]
    """The rate for wrong actions, and that for right ones."""
    seed: int

    def _span(self, number: int) -> slice:
        return slice(*(len(self.rows) * k // self.rounds for k in (number, number + 1)))

    def deploy(
        self, context: Context, number: int, logger: Run | Profile
    ) -> tuple[list[interactions.NewInteraction], list[outcomes.Outcome]]:
        """What the round of this number, from 0, adds to the log."""
        from decisiontool.learning.inference import predict, probabilities_of, within_window

        run = logger if isinstance(logger, Run) else None
        head, rows = heads.load_or_start(context, logger), self.rows[self._span(number)]
        grouped = Catalogue().group(rows)
        within_window(head, grouped.records)
        fields = grouped.fields
        probabilities = probabilities_of(head, fields, predict(head, grouped.records))
        for_actions, for_flips = (
            np.random.default_rng([self.seed, stream]).random(len(self.rows))[self._span(number)]
            for stream in (_ACTIONS, _FLIPS)
        )
        sizes = np.array([len(field.keys) for field in fields])
        actions, propensities = self.rule.draw(probabilities, sizes, for_actions)
        taken = [
            interactions.NewInteraction(
                *(row.id, row.question, row.label, row.asked, row.state),
                action=field.keys[action],
                propensity=float(propensity),
                recommendation=field.keys[top],
                run_id=run.run_id if run else None,
                suggestion=row.suggestion,
            )
            for row, field, action, propensity, top in zip(
                rows, fields, actions, propensities, probabilities.argmax(axis=1), strict=True
            )
        ]
        right = np.array([done.action == row.answer for done, row in zip(taken, rows, strict=True)])
        # With the same uniforms, a row that flips at one rate flips at every higher one.
        seen = right ^ (for_flips < np.where(right, self.flip[1], self.flip[0]))
        return taken, [
            outcomes.Outcome(
                *(done.id, done.question, done.label, outcome),
                judged=done.action,
                status=outcomes.MATCHED,
            )
            for done, outcome in zip(taken, seen.tolist(), strict=True)
        ]

    def play(
        self,
        context: Context,
        log: logs.Log,
        first: Run | None,
        profile: str | None,
        settings: Mapping[str, Any],
    ) -> list[Round]:
        """Go on from the first round, which is logged. What is there already isn't done again.

        Each head starts afresh from the `first` logger, so an early mistake isn't inherited.
        """
        config = train.TrainConfig(
            profile=profile,
            from_head=first.run_id if first else None,
            settings={"train.seed": self.seed, **settings},
        )
        for number in range(self.rounds):
            with reading(context) as db:
                done = counts.size(db, log.log_id) > self._span(number).stop
            if done:
                continue
            run = self._trained(context, log, number, config)
            if number + 1 < self.rounds:
                taken, seen = self.deploy(context, number + 1, run)
                with writing(context) as db:
                    interactions.append(db, log.log_id, taken)
                    outcomes.append(db, log.log_id, seen, dated_on_receipt=False)
        with reading(context) as db:
            logged = interactions.read(db, log.log_id)
        wrong = [done.action != row.answer for done, row in zip(logged, self.rows, strict=False)]
        spans = [wrong[self._span(number)] for number in range(self.rounds)]
        return [Round(k + 1, len(span), sum(span), _name(k)) for k, span in enumerate(spans)]

    def _trained(
        self, context: Context, log: logs.Log, number: int, config: train.TrainConfig
    ) -> Run:
        name = _name(number)

        def stored() -> Run | None:
            with reading(context) as db:
                return next((r for r in runs.every(db, log.log_id) if r.name == name), None)

        if stored() is None:
            note(context, f"Round {number + 1} of {self.rounds} is logged.")
            n = self._span(number).stop
            train.train_or_resume(context, log, replace(config, name=name, n=n))
        run = stored()
        assert run is not None
        return run


def _name(number: int) -> str:
    return f"round-{number + 1}"
