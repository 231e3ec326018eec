"""Compares decisiontool with similar tools in a single run. Run it on an idle machine.

    make bench
    python benchmarks/peers.py [STUDY ...] [--split unlogged]

Every study uses Banking77 with 77 options, N = 5,000 and the default profile.
"""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import engines
import guarantee
import numpy as np
from estimates import LOGS, ROWS, predict_split
from estimators.bandits import cressieread, gaussian, ips
from peer_speed import speed
from quality import Bench, N, main

from decisiontool.report.blocks import Column, PageBlock, Table, label
from decisiontool.stats import off_policy
from decisiontool.stats.off_policy_rows import LoggedArrays, OffPolicyRows
from decisiontool.stats.outcome_likelihood import Observations
from decisiontool_runtime.routing.exploration import EPSILON, ExplorationRule


def estimating(bench: Bench) -> Iterator[PageBlock]:
    """Compare off-policy estimators on logs that are simulated as in estimates.py."""
    bench.workspace.simulate("banking77", n=N, options="all")
    logger, gold = predict_split(bench, "start")
    p, _ = predict_split(bench, bench.workspace.train(learner="caps-brier").run)
    truth, estimates = (p.argmax(axis=1) == gold).mean(), defaultdict[str, list[Any]](list)
    rule, sizes = ExplorationRule(EPSILON, 0.1), np.full(ROWS, p.shape[1])
    for seed in range(LOGS):
        random = np.random.default_rng(seed)
        rows = random.integers(len(gold), size=ROWS)
        action, propensity = rule.draw(logger[rows], sizes, random.random(ROWS))
        observed = Observations(action, (action == gold[rows]).astype(float), np.ones(ROWS))
        logged = LoggedArrays(observed, propensity, np.full(ROWS, -1), np.arange(ROWS))
        ours = off_policy.estimate_all(OffPolicyRows.from_logits(np.log(p[rows]), logged))[
            "accuracy"
        ]
        estimates["decisiontool"].append((ours.value, ours.low, ours.high))
        max_weight, agrees = p.shape[1] / 0.1, p[rows].argmax(axis=1) == action
        for name, pair in {
            "IPS, Gaussian": (ips.Estimator(), gaussian.Interval()),
            "Cressie-Read": (
                cressieread.Estimator(0, max_weight),
                cressieread.Interval(0, max_weight),
            ),
        }.items():
            for row in np.c_[propensity, observed.outcome, agrees].tolist():
                for x in pair:
                    x.add_example(*row)
            estimates[f"vw-estimators, {name}"].append((pair[0].get(), *pair[1].get()))

    def cells(value: Any, low: Any, high: Any) -> list[str]:
        error, covered = np.sqrt(np.mean((value - truth) ** 2)), (low <= truth) & (truth <= high)
        return [f"{error:.3f}", f"{covered.mean():.1%}", f"{np.mean(high - low):.3f}"]

    yield Table(
        f"Estimating an accuracy of {truth:.3f} from {ROWS:,} outcomes, {LOGS} times",
        [label(""), *map(Column, ("RMSE", "95% interval holds it", "width"))],
        [[name, *cells(*np.array(values).T)] for name, values in estimates.items()],
    )


if __name__ == "__main__":
    studies = {x.__name__: x for x in (speed, engines.engines, estimating)}
    main(studies | {"thresholds": guarantee.exact}, __doc__)
