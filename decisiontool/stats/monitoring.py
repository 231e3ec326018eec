"""A sequential test that an error rate has risen above a limit, valid however often it is checked.

This is a test by betting. If the bets on errors are fair when the rate equals the limit, the wealth
ever reaches 1 / a with probability at most a (Ville's inequality). The stake is split among bets of
several sizes and among starting times, so that a good year can't hide a bad week.
"""

import numpy as np

from decisiontool.stats.scores import Floats

# The error rates that are bet on, as multiples of the limit's odds.
_ODDS = (1.3, 1.7, 2.5, 5.0, 15.0)


def log_wealth(errors: Floats, answers: Floats, limit: float) -> Floats:
    """Return the log of the wealth after each unit, such as a record. All arrays are [units].

    Each unit counts once, by its own rate `errors / answers`. Adding an error never lowers the
    wealth, so an outcome that is still unknown can safely be counted as right.
    """
    excess = errors / answers - limit
    # The stake that is still unplayed before each unit, from all of it down to none.
    reserve = 1 / np.log2(np.arange(len(excess) + 1) + 2.0)
    paths = []
    for odds in _ODDS:
        rate = limit * odds / (1 - limit + limit * odds)
        gains = np.log1p((rate - limit) / (limit * (1 - limit)) * excess)
        total = gains.cumsum()
        played = np.logaddexp.accumulate(np.log(-np.diff(reserve)) - (total - gains)) + total
        paths.append(np.logaddexp(played, np.log(reserve[1:])))
    wealth: Floats = np.logaddexp.reduce(paths, axis=0) - np.log(len(_ODDS))
    return wealth
