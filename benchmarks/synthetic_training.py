"""Trains the default learner's stack on a simulated log, with synthetic features."""

from dataclasses import replace
from functools import cache

import numpy as np
from scipy.sparse import csr_array

from decisiontool.logs import training_rows
from decisiontool.stacking.cross_fit import CrossFitPlan
from decisiontool.stacking.examples import FeedbackArrays, QuestionExamples
from decisiontool.stacking.stack import fit_stack
from decisiontool.stats.outcome_likelihood import NO_FLIPS
from decisiontool.training.fold_assignment import assign_folds
from decisiontool_runtime.arrays import NO_OPTION, Ints, Matrix, log_softmax
from decisiontool_runtime.stack.features import StateFeatures
from tests.fixtures.memory_log import MemoryLog
from tests.fixtures.simulated_logs import OPTIONS, Scenario, Truth, get_case, make_population

_FOLDS, _DIMENSIONS, _WORDS, _WORDS_PER_TEXT = 5, 32, 500, 6


@cache
def _make_features(logger: str, size: int) -> tuple[StateFeatures, Matrix]:
    """Return each case's features, and the log-probabilities of a weak starting head.

    Most dimensions and most words are noise, so that the learner has room to overfit.
    """
    evidence, random = make_population(logger, size=size).evidence, np.random.default_rng(2)
    vectors = np.hstack([evidence, random.normal(size=(size, _DIMENSIONS - len(OPTIONS)))])
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    terms = random.integers(_WORDS, size=(size, _WORDS_PER_TEXT))
    hinted = (evidence + random.gumbel(size=evidence.shape)).argmax(axis=1)
    terms[:, 0] = 10 * hinted + terms[:, 0] % 10
    values = np.full(terms.size, _WORDS_PER_TEXT**-0.5, dtype=np.float32)
    positions = (np.arange(size).repeat(_WORDS_PER_TEXT), terms.ravel())
    words = csr_array((values, positions), shape=(size, _WORDS))
    features = StateFeatures(vectors.astype(np.float32), words, np.zeros((size, 0), np.float32))
    base = log_softmax((evidence + random.normal(0, 2, evidence.shape)) / 2)
    return features, base.astype(np.float32)


def _find_columns(keys: list[str | None]) -> Ints:
    return np.array([NO_OPTION if key is None else OPTIONS.index(key) for key in keys])


def train_stack(log: MemoryLog, scenario: Scenario) -> tuple[MemoryLog, Truth]:
    """Return the log with a stack as its head, and how the final model does on unlogged cases."""
    population = scenario.population
    features, base = _make_features(scenario.logger, len(population.gold))
    rows, picks = training_rows.select_with_external_picks(log.rows, log.history.catalog)
    folds, cases = assign_folds(rows, _FOLDS, (), 0), np.array(list(map(get_case, rows)))
    feedback = FeedbackArrays(
        offered=np.ones((len(rows), len(OPTIONS)), dtype=bool),
        action=_find_columns([row.action for row in rows]),
        outcome=np.array([row.outcome for row in rows], dtype=np.float32),
        correction=_find_columns([row.correction for row in rows]),
        suggestion=_find_columns([picks.get(row.seq) for row in rows]),
        weight=np.ones(len(rows), dtype=np.float32),
        fold=np.array([folds.fold[row.seq] for row in rows]),
        unit=np.array([folds.unit[row.seq] for row in rows]),
    )
    examples = QuestionExamples(features.take(cases), base[cases], feedback)
    plan = CrossFitPlan(examples, feedback.likelihood(NO_FLIPS), _FOLDS, folds.timed, _WORDS)
    stack = fit_stack(plan, lambda: None)

    logged, unlogged = np.array(list(map(get_case, log.rows))), population.future
    unlogged[logged] = False
    members = []
    for model in (*stack.fold_models, stack.model):
        asked = np.flatnonzero(population.future) if model is stack.model else logged
        columns = np.broadcast_to(np.arange(len(OPTIONS)), base[asked].shape)
        members.append(logits := np.zeros(base.shape))
        unsuggested = np.full(len(asked), NO_OPTION)
        logits[asked] = model.logits(features.take(asked), columns, base[asked], unsuggested)
    truth = scenario.measure_head(replace(population, logits=members[-1]), unlogged)
    return log.with_head(members, folds.fold), truth
