"""Sequential tests that an error rate has risen above a limit, valid however often they run.

These are tests by betting. If the bets on errors are fair when the rate equals the limit, the
wealth ever reaches 1 / a with probability at most a (Ville's inequality). One stake is split among
bets of several sizes and among starting times, so that a good year can't hide a bad week.
"""

import numpy as np

from decisiontool_runtime.arrays import Floats, Ints

# The error rates that are bet on, as multiples of the limit's odds.
_ODDS = (1.3, 1.7, 2.5, 5.0, 15.0)
# `log_wealth` never plays this share of the stake in fewer than 2**32 units, so reviews can.
_REVIEW_STAKE = 1 / 32


def log_wealth(
    errors: Floats, answers: Floats, limit: float | Floats, positions: Ints | None = None
) -> Floats:
    """Return the log of the wealth after each unit, such as a record. All arrays are [units].

    Each unit counts once, by its own rate `errors / answers`, against its own limit. Adding an
    error never lowers the wealth, so an outcome that is still unknown can safely count as right.

    `positions` are the units' places in a longer stream. Tests on disjoint parts of one stream
    share one stake, so the bound 1 / a holds for all of them together, however many there are.
    """
    excess = errors / answers - limit
    positions = np.arange(len(excess)) if positions is None else positions
    unplayed = _compute_reserve(positions + 1)
    stakes = np.log(_compute_reserve(positions) - unplayed)
    paths = []
    for odds in _ODDS:
        gains = np.log1p(_compute_bet(limit, odds) * excess)
        total = gains.cumsum()
        paths.append(np.logaddexp.accumulate(stakes - (total - gains)) + total)
    played = np.logaddexp.reduce(paths, axis=0) - np.log(len(_ODDS))
    wealth: Floats = np.logaddexp(played, np.log(unplayed))
    return wealth


def log_review_wealth(rates: Floats, limit: Floats, chance: float, review: int) -> float:
    """Return the log of the wealth that a log's random review earns. Reviews count from 0.

    `rates` [units] are Horvitz-Thompson estimates: a drawn error counts as 1 / its chance of being
    drawn, and an undrawn answer as 0. The bets are scaled by `chance`, the typical such chance.
    """
    gains = [np.log1p(chance * _compute_bet(limit, odds) * (rates - limit)).sum() for odds in _ODDS]
    before, after = _compute_reserve(np.array([review, review + 1]))
    return float(np.logaddexp.reduce(gains) + np.log(_REVIEW_STAKE * (before - after) / len(_ODDS)))


def find_stretch_start(rates: Floats, limit: Floats) -> int:
    """Return the first unit of the run of excess errors that ends with the last unit (CUSUM).

    An error that is reported late can only move the start back.
    """
    # Against the limit itself, the start would wander far back in a stream that sat at the limit.
    excess = rates - _raise_odds(limit, _ODDS[0])
    return int(np.append(0, excess[:-1].cumsum()).argmin())


def _compute_reserve(positions: Ints) -> Floats:
    """Return the stake that is still unplayed before each position, from all of it down to none."""
    reserve: Floats = 1 / np.log2(positions + 2.0)
    return reserve


def _raise_odds(limit: float | Floats, odds: float) -> float | Floats:
    return limit * odds / (1 - limit + limit * odds)


def _compute_bet(limit: float | Floats, odds: float) -> float | Floats:
    return (_raise_odds(limit, odds) - limit) / (limit * (1 - limit))
