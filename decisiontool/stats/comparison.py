"""How a trained head, the baseline and the logger compare on a log's own outcomes."""

from dataclasses import dataclass

from decisiontool.stats.bootstrap import Estimate
from decisiontool.stats.verdicts import Verdict


@dataclass(frozen=True)
class Tally:
    """The shares of rows on which the log shows a pick to be right, to be wrong, or neither.

    A pick is unknown where the logged action failed, and the pick is another of several options.
    """

    right: float
    wrong: float
    unknown: float


@dataclass(frozen=True)
class BaselineComparison:
    n: int
    """The answered rows, each of which the head and the baseline answered out of fold."""
    head: Tally
    baseline: Tally
    logger: Tally
    lead: Estimate
    """The head's share of right picks less the baseline's, with an unknown pick counted as half."""
    verdict: Verdict
    kept_baseline: bool
    """Whether the stack was shown to be worse, so that the head answers with the baseline."""
