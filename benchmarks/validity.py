"""Measures how often limits break and intervals miss, on logs whose population is known.

    python benchmarks/validity.py [STUDY ...] [--draws 200]

Each draw is a log of 1,000 rows with five options, which goes through the commands' own functions
with default settings. At most 10% of fits may break the 5% limit on the cases to come, and at least
93% of the 95% intervals must hold the truth.
"""

import argparse
import gc
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from datetime import timedelta
from itertools import product

import numpy as np
from synthetic_training import train_stack

from decisiontool.evaluation.comparison import holdout_comparison
from decisiontool.evaluation.comparison.holdout_comparison import HeadScores
from decisiontool.policies import risk_budget
from decisiontool.report.blocks import Column, Table, label
from decisiontool.report.render import markdown
from decisiontool.review.session import ReviewSession
from decisiontool_runtime.arrays import Floats
from decisiontool_store.interactions import Interaction
from decisiontool_store.tracking.risk_tests import RiskTest
from tests.fixtures import memory_log
from tests.fixtures.memory_log import DrawScore, MemoryLog, TablePredictor, average, simulate
from tests.fixtures.simulated_logs import LOGGERS, OUTCOMES, Scenario, get_case, make_population

_SCORE_TITLES = (
    "limit broken",
    "cases taken",
    "accuracy: covered",
    "width",
    "versus logger: covered",
    "width",
    "drift found",
)


def _make_table(
    title: str, labels: Sequence[str], figures: Sequence[str], rows: list[list[str]]
) -> Table:
    return Table(title, [*map(label, labels), *map(Column, figures)], rows)


def _format_scores(scores: Sequence[DrawScore]) -> list[str]:
    """Give each figure for every stage, such as before and after a review."""
    formats = (".1%", ".2f", ".1%", ".3f", ".1%", ".3f", ".0%")
    columns = zip(formats, zip(*scores, strict=True), strict=True)
    return [" / ".join(format(x, spec) for x in values) for spec, values in columns]


def _make_flat_scenario(logger: str, outcomes: str, risk: float, rows: int = 1000) -> Scenario:
    """Return a scenario in which every threshold breaks the limit."""
    return Scenario(make_population(logger).with_flat_risk(risk), logger, outcomes, rows)


def grid(draws: int) -> Iterator[Table]:
    for logger in LOGGERS:
        rows = [
            [outcomes, *_format_scores(simulate(Scenario.from_names(logger, outcomes), draws))]
            for outcomes in OUTCOMES
        ]
        title = f"Logger: {logger}. No labels / 100 labels"
        yield _make_table(title, ["outcomes"], _SCORE_TITLES, rows)


def edge(draws: int) -> Iterator[Table]:
    """Fit a head that just breaks the limit at every threshold, which leaves a test no slack."""
    cells = [
        ("deterministic", "corrected"),
        ("better informed", "complete"),
        ("better informed", "failures under-reported"),
        ("exploring, blind to an option", "complete"),
    ]
    rows = [
        [*cell, *_format_scores(simulate(_make_flat_scenario(*cell, 0.051), draws))]
        for cell in cells
    ]
    title = "A risk of 5.1% throughout. No labels / 100 labels"
    yield _make_table(title, ["logger", "outcomes"], _SCORE_TITLES, rows)


def retraining(draws: int) -> Iterator[Table]:
    """Train on the log, review it, and train again. The truth is that of the final model."""
    cells = [
        ("exploring", "complete"),
        ("deterministic", "complete"),
        ("blind to an option", "complete"),
        ("deterministic", "failures under-reported"),
        ("better informed", "copies"),
    ]
    rows = []
    for logger, outcomes in cells:
        scenario, pairs = Scenario(make_population(logger, size=40_000), logger, outcomes), []
        for seed in range(draws):
            first, truth = train_stack(MemoryLog.draw(scenario, seed), scenario)
            second, later_truth = train_stack(first.review(100), scenario)
            pairs.append((first.score(truth), second.score(later_truth)))
        rows.append([logger, outcomes, *_format_scores([*map(average, zip(*pairs, strict=True))])])
    title = "Out-of-fold figures. No labels / retrained with 100 labels"
    yield _make_table(title, ["logger", "outcomes"], _SCORE_TITLES, rows)


class _UnsavedSession(ReviewSession):
    def answer(self, key: str | None) -> None:
        self._answers.append(key)


def _stop_at_first_miss(log: MemoryLog, truth: float) -> bool:
    """Return whether the interval on the reviewer's screen holds the truth after every label."""
    draw = log.draw_review(100)
    session = _UnsavedSession(memory_log.CONTEXT, draw)
    for row in draw.rows:
        session.answer(log.get_label(row))
        estimate = session.estimate_accuracy()
        if estimate is None or not memory_log.score_interval(estimate, truth)[0]:
            return False
    return True


def _label_until_fit(log: MemoryLog) -> float | None:
    """Label sheets of 25 rows, up to 300 rows, and return the first threshold that passes."""
    for _ in range(12):
        if (threshold := log.fit()) is not None or not log.judged.replay.right.unknown.any():
            return threshold
        log = log.review(25, watched=False)
    return log.fit()


def _skip_hard_rows(scenario: Scenario, seed: int) -> DrawScore:
    def is_hard(row: Interaction) -> bool:
        return not scenario.population.right[get_case(row)] and row.seq % 2 == 0

    return MemoryLog.draw(scenario, seed).review(100, skips=is_hard).score(scenario.truth)


def reviewers(draws: int) -> Iterator[Table]:
    stopping, refitting, skipping = [], [], []
    for cell in (("blind to an option", "complete"), ("deterministic", "half pending")):
        scenario = Scenario.from_names(*cell)
        logs = (MemoryLog.draw(scenario, seed) for seed in range(draws))
        covered = [_stop_at_first_miss(log, scenario.truth.accuracy) for log in logs]
        stopping.append([*cell, f"{np.mean(covered):.1%}"])
        scores = average([_skip_hard_rows(scenario, seed) for seed in range(draws)])
        skipping.append([*cell, *_format_scores([scores])])
    for cell in (("better informed", "failures under-reported"), ("deterministic", "half pending")):
        flat = _make_flat_scenario(*cell, 0.051)
        passed = [_label_until_fit(MemoryLog.draw(flat, seed)) is not None for seed in range(draws)]
        refitting.append([*cell, f"{np.mean(passed):.1%}"])
    labels = ["logger", "outcomes"]
    yield _make_table("Stops at the first miss in 100 labels", labels, ["covered"], stopping)
    yield _make_table("Skips half of the head's errors", labels, _SCORE_TITLES, skipping)
    title = "Labels 25 more until a fit passes, with a risk of 5.1% throughout"
    yield _make_table(title, labels, ["limit broken"], refitting)


def _refit(log: MemoryLog, sizes: Sequence[int], days: int) -> list[float | None]:
    """Fit on the log's first rows for each size, this many days apart."""
    whole, thresholds, tests = log.calibration_set, [], list[RiskTest]()
    assert whole.judged is not None
    seqs = np.array([row.seq for row in whole.judged.rows])
    for size in sizes:
        rows = seqs <= size
        threshold = None
        if rows.any():
            sample = replace(whole, graded=whole.graded.take(rows), judged=whole.judged.take(rows))
            threshold, test = memory_log.fit_threshold(sample, tests)
            tests.append(test)
        thresholds.append(threshold)
        tests = [x._replace(created_at=x.created_at - timedelta(days)) for x in tests]
    return thresholds


def _draw_undated(scenario: Scenario, seed: int) -> MemoryLog:
    """Draw a log without times, so that every fit uses all the rows so far."""
    log = MemoryLog.draw(scenario, seed)
    return replace(log, rows=[row._replace(time=None) for row in log.rows])


def refits(draws: int) -> Iterator[Table]:
    """Refit on a log that has every label, since unknown rows would only make a fit cautious."""
    rows = []
    for risk, step in ((0.06, 50), (0.051, 50), (0.051, 5)):
        sizes = range(500, 500 + 30 * step, step)
        flat = _make_flat_scenario("deterministic", "corrected", risk, sizes[-1])
        passed = [any(_refit(_draw_undated(flat, seed), sizes, 1)) for seed in range(draws)]
        rows.append([f"{risk:.1%}", str(step), f"{np.mean(passed):.1%}"])
    title = "30 nightly fits, from 500 rows"
    yield _make_table(title, ["risk", "new rows a night"], ["ever broken"], rows)

    sizes, runs = range(1000, 1000 + 52 * 75, 75), []
    scenario = Scenario.from_names("deterministic", "corrected", sizes[-1])
    for seed in range(draws):
        log = _draw_undated(scenario, seed)
        measured = map(scenario.truth.measure_policy, [*_refit(log, sizes, 7), log.fit()])
        taken, broken = np.array(list(measured)).T
        # A policy that takes less than the live one doesn't go live, so the best so far stays.
        first = broken[: risk_budget.WINDOW.days // 7 + 1].any()
        runs.append((first, broken[:-1].any(), taken[-2], taken[:-1].max(), taken[-1]))
    window, year, last, live, single = np.mean(runs, axis=0)
    figures = {
        "broken in the first 90 days": f"{window:.1%}",
        "in the year": f"{year:.1%}",
        "taken by a single fit": f"{single:.3f}",
        "by the last fit": f"{last:.3f} ({last / single:.0%})",
        "by the live policy": f"{live:.3f} ({live / single:.0%})",
    }
    title = "52 weekly fits, from 1,000 rows and with 75 more a week"
    yield _make_table(title, [], list(figures), [list(figures.values())])


def _make_rival(scenario: Scenario, accuracy: float) -> Floats:
    """Return the logits of a head that reads the same cases, with noise that sets its accuracy."""
    from scipy.optimize import brentq

    population = scenario.population
    noise = np.random.default_rng(1).normal(size=population.evidence.shape)
    hint = np.eye(noise.shape[1])[population.gold]

    def build(strength: float) -> Floats:
        return np.asarray(2 * (population.evidence + 0.8 * noise + strength * hint))

    def excess(strength: float) -> float:
        right = build(strength).argmax(axis=1) == population.gold
        return float(right[population.future].mean()) - accuracy

    return build(brentq(excess, -3, 6, xtol=1e-4))


def _is_called_better(log: MemoryLog, live: Floats | None) -> bool:
    """Compare the log's head with the live head, or with the logger if there is none."""
    recent = np.arange(len(log.judged))[-len(log.recent) :]
    ours = HeadScores(log.recent, 0)
    if live is None:
        difference = holdout_comparison.compare_with_logger(ours)
    else:
        theirs = replace(log, predictor=TablePredictor([live])).judged.take(recent)
        difference = holdout_comparison.compare_scores(ours, HeadScores(theirs, 0))
    return difference is not None and difference.verdict == "better"


def promotion(draws: int) -> Iterator[Table]:
    """Judge a calibrated head against the logger, and against an overconfident live head."""
    rows = []
    for against, outcomes in (
        ("logger", "complete"),
        ("logger", "failures under-reported"),
        ("live head", "complete"),
    ):
        scenario, cells = Scenario.from_names("deterministic", outcomes, 300), []
        live = 3 * scenario.population.logits if against == "live head" else None
        level = scenario.truth.accuracy - (scenario.truth.lead if live is None else 0)
        for gap in (-0.09, 0, 0.09):
            rival, verdicts = TablePredictor([_make_rival(scenario, level + gap)]), []
            for seed in range(draws):
                log = replace(MemoryLog.draw(scenario, seed), predictor=rival)
                verdicts.append([_is_called_better(x, live) for x in (log, log.review(100))])
            cells.append(" / ".join(f"{x:.1%}" for x in np.mean(verdicts, axis=0)))
        rows.append([against, outcomes, *cells])
    titles = ["9 points worse", "equal", "9 points better"]
    title = "Called better, on 300 rows. No labels / 100 labels"
    yield _make_table(title, ["against", "outcomes"], titles, rows)


def shifts(draws: int) -> Iterator[Table]:
    """Vary the size and the age of a shift. The drift test can't see a small or a recent one."""
    rows, logger = [], "deterministic"
    for size, share in (*product((0.02, 0.05, 0.08, 0.11), [0.3]), (0.15, 0.1), (0.15, 0.05)):
        scenario = Scenario(make_population(logger, size), logger, "shift", shifted_share=share)
        population = scenario.population
        fall = population.right[~population.future].mean() - scenario.truth.accuracy
        scores = _format_scores(simulate(scenario, draws))
        rows.append([f"{fall:.3f}", f"{share * scenario.rows:.0f}", *scores])
    labels = ["fall in accuracy", "rows since"]
    yield _make_table("Shifts. No labels / 100 labels", labels, _SCORE_TITLES, rows)


STUDIES: dict[str, Callable[[int], Iterator[Table]]] = {
    x.__name__: x for x in (grid, edge, retraining, reviewers, refits, promotion, shifts)
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("studies", nargs="*", metavar="STUDY", help=", ".join(STUDIES))
    parser.add_argument("--draws", type=int, default=200)
    arguments = parser.parse_args()
    if unknown := set(arguments.studies) - set(STUDIES):
        parser.error(f"unknown studies: {', '.join(sorted(unknown))}")
    if arguments.draws < 1:
        parser.error("--draws must be at least 1")
    gc.set_threshold(50_000, 20, 100)  # The default keeps scanning the rows' tuples.
    with memory_log.skip_unused_work():
        for name in arguments.studies or STUDIES:
            for table in STUDIES[name](arguments.draws):
                print(markdown.render([table]), flush=True)


if __name__ == "__main__":
    main()
