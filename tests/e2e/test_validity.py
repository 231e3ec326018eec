"""A quick form of benchmarks/validity.py: by default, limits hold and intervals cover."""

from dataclasses import astuple

import numpy as np
import pytest
from scipy.stats import binom

from decisiontool.context import get_or_create_log
from decisiontool.evaluation.off_policy import holdout
from decisiontool.runs import heads
from decisiontool_store import interactions
from decisiontool_store.interactions import NewInteraction
from tests.fixtures.memory_log import MemoryLog, score_interval, simulate, skip_unused_work
from tests.fixtures.simulated_logs import LIMIT, LOGGERS, OUTCOMES, Scenario

DRAWS = 3


def find_failures(scenarios, draws):
    """Name each promise that a group of cells misses by more than chance explains."""
    with skip_unused_work():
        scores = {(s.logger, s.outcomes): simulate(s, draws) for s in scenarios}
    failures = set()
    for name in {"", *np.ravel(list(scores))}:
        group = [stages for cell, stages in scores.items() if name in ("", *cell)]
        total = draws * len(group)
        for stage in zip(*group, strict=True):
            misses = {
                "limit": ([x.broken for x in stage], 0.1),
                "accuracy": ([1 - x.accuracy_covered for x in stage], 0.05),
                "versus_logger": ([1 - x.lead_covered for x in stage], 0.05),
            }
            for promise, (rates, allowed) in misses.items():
                if round(total * np.mean(rates)) > binom.ppf(0.999, total, allowed):
                    failures.add((name, promise))
    return failures, scores


def test_limits_hold_and_intervals_cover_for_every_logger_and_kind_of_outcome():
    cells = [Scenario.from_names(logger, outcomes) for logger in LOGGERS for outcomes in OUTCOMES]
    failures, scores = find_failures(cells, DRAWS)
    assert not failures
    # Refusing everything would be valid too. The true thresholds take .65 to .79 of the cases.
    reviewed = [scores[logger, "complete"][1] for logger in LOGGERS]
    assert np.mean([x.taken for x in reviewed]) > 0.55
    assert np.mean([x.accuracy_width for x in reviewed]) < 0.08


def test_the_simulation_fails_if_pending_rows_are_dropped(monkeypatch):
    monkeypatch.setattr(holdout.assumptions, "has_random_outcomes", lambda log: True)
    failures, _ = find_failures([Scenario.from_names("deterministic", OUTCOMES[2])], 8)
    assert {("", "limit"), ("", "accuracy")} <= failures


def test_a_false_alarm_of_drift_leaves_the_truth_in_the_interval():
    scenario = Scenario.from_names("exploring", "complete")
    log = MemoryLog.draw(scenario, 92)  # Its newest 69 rows have too few errors, by chance.
    assert log.recent.drift is not None
    assert score_interval(log.estimate()[0], scenario.truth.accuracy)[0]


@pytest.mark.parametrize(
    "cell",
    [
        ("exploring", "failures under-reported"),
        ("blind to an option", "deferred"),
        ("better informed", "copies"),
        ("deterministic", "shift"),
    ],
)
def test_a_real_store_gives_the_same_figures(cell, workspace, fake_predictor, monkeypatch):
    log = MemoryLog.draw(Scenario.from_names(*cell), 0)
    monkeypatch.setattr(heads, "load_predictor", lambda *_: log.predictor)
    with workspace.begin_write() as db:
        rows = (NewInteraction(*(getattr(r, k) for k in NewInteraction._fields)) for r in log.rows)
        interactions.append(db, get_or_create_log(db, "default").log_id, rows)
    answered = [row for row in log.rows if row.outcome is not None]
    workspace.log_outcomes([{"id": row.id, "outcome": row.outcome} for row in answered])

    def compare(log):
        metrics = workspace.evaluate("start", off_policy=True).metrics
        fit = workspace.fit_policy("start", max_risk=LIMIT)
        with skip_unused_work():
            accuracy, lead = log.estimate()
            assert fit.threshold == pytest.approx(log.fit())
        assert astuple(metrics["accuracy"]) == pytest.approx(astuple(accuracy))
        assert astuple(metrics["versus_logger"]) == pytest.approx(astuple(lead))

    compare(log)
    session, by_id = workspace.start_review("start", n=12), {row.id: row for row in log.rows}
    while case := session.case:
        session.answer(None if by_id[case.id].seq % 5 == 0 else log.get_label(by_id[case.id]))
    session.finish()
    compare(log.review(12, skips=lambda row: row.seq % 5 == 0))
