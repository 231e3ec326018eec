"""Reads a log's automated answers as one stream, each with the error limit that it is held to."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, fields
from datetime import UTC, datetime
from functools import cache
from typing import Any

import numpy as np

from decisiontool.logs import assumptions, settling
from decisiontool.logs.option_catalog import OptionCatalog
from decisiontool.policies.policy_versions import PolicyEvidence
from decisiontool.runs import policy_lookup
from decisiontool.stats.outcome_likelihood import FlipRates
from decisiontool_runtime.arrays import Flags, Floats, Ints
from decisiontool_store.logs import Log
from decisiontool_store.serving import decisions, policies, promotions
from decisiontool_store.serving.policies import Policy
from decisiontool_store.serving.promotions import Promotion
from decisiontool_store.sql import Db
from decisiontool_store.tracking import reviews

PartKey = tuple[str, str | None]
"""A question, and the top option if that option has its own fitted threshold."""


@dataclass(frozen=True)
class MonitorInputs:
    """What monitoring needs from the store."""

    columns: Mapping[str, Any]
    review_spans: list[tuple[int, int]]
    versions: Mapping[int, Policy]
    switches: list[Promotion]
    live: Policy
    catalog: OptionCatalog
    settled_before: datetime | None
    random_outcomes: bool

    @classmethod
    def read(cls, db: Db, log: Log) -> "MonitorInputs":
        return cls(
            decisions.read_acted_columns(db, log.log_id),
            reviews.list_spans(db, log.log_id),
            policies.read_by_version(db, log.log_id),
            promotions.read_history(db, log.log_id),
            promotions.get_live_policy(db, log.log_id),
            OptionCatalog.load(db, log.log_id),
            settling.get_settled_before(log),
            assumptions.has_random_outcomes(log),
        )

    def list_promises(self) -> list[tuple[datetime | None, float]]:
        """Return the time and the `max_risk` of each switch to a policy that has one."""
        promises = (
            (switch.created_at, _get_promise(self.versions[switch.policy_version]))
            for switch in self.switches
        )
        return [(time, promise) for time, promise in promises if promise is not None]


@dataclass(frozen=True)
class ActedAnswers:
    """Automated answers, oldest first. `decisions.read_acted_columns` describes most columns."""

    seq: Ints
    unit: Ints
    time: Ints
    version: Ints
    wrong: Floats
    reported: Flags
    reviewed: Flags
    chance: Floats
    drawn: Flags
    part: Ints
    """The index of the answer's `PartKey`."""
    settled: Flags
    promise: Floats
    """The `max_risk` that the answer is held to."""
    limit: Floats
    """The rate of logged errors that `promise` allows, given the flip rates."""

    def __len__(self) -> int:
        return len(self.seq)

    def take(self, rows: Flags | Ints | slice) -> "ActedAnswers":
        return ActedAnswers(*(getattr(self, field.name)[rows] for field in fields(self)))

    @property
    def known(self) -> Flags:
        return ~np.isnan(self.wrong)

    @property
    def in_random_sample(self) -> Flags:
        """The answers that count if outcomes are a random sample. Reviews favour some rows."""
        return self.known & self.settled & (self.reported | ~self.reviewed)

    @property
    def in_review_frame(self) -> Flags:
        """The answers that a review could draw, and whose outcome nobody has reported since."""
        return (self.chance > 0) & ~(self.reported & self.known)

    def count_units(self) -> int:
        return len(sort_distinct(self.unit))

    def average_by_unit(self, values: Floats) -> Floats:
        """Return the mean of `values` [answers] in each unit. Only units are independent."""
        index = np.unique(self.unit, return_inverse=True)[1]
        return np.bincount(index, values) / np.bincount(index)


def sort_distinct(values: Ints) -> Ints:
    # Asking for counts makes NumPy sort, which is far quicker here than its default of hashing.
    return np.unique(values, return_counts=True)[0]


def to_microseconds(time: datetime | None) -> int:
    """Return a naive UTC time on the scale of `ActedAnswers.time`. None is before any answer."""
    return 0 if time is None else int(np.datetime64(time, "us").astype(np.int64))


def to_datetime(microseconds: int) -> datetime:
    """Return a value of `ActedAnswers.time` as a UTC time, rounded down to a second."""
    return datetime.fromtimestamp(int(microseconds) // 10**6, UTC)


def build_answers(
    inputs: MonitorInputs, max_risk: float | None, flip_rates: FlipRates | None
) -> tuple[ActedAnswers, list[PartKey]]:
    """Return the answers that have a limit, and the keys of their parts.

    An answer is held to its own version's `max_risk`, or else to the one that was last live.
    `max_risk` replaces those limits, and applies to every answer if no live policy ever had one.
    """
    columns = inputs.columns
    version, time = columns["policy_version"], columns["time"]
    size = max(inputs.versions) + 1
    own, floor, ceiling = np.full(size, np.nan), np.zeros(size), np.ones(size)
    fitted_options = {}
    for number, policy in inputs.versions.items():
        evidence: PolicyEvidence = json.loads(policy.evidence)
        fitted = FlipRates(evidence.get("false_right", 0.0), evidence.get("false_wrong", 0.0))
        rates = fitted if flip_rates is None else flip_rates
        own[number] = _get_promise(policy) or np.nan
        floor[number], ceiling[number] = 1 - rates.apply(1.0), 1 - rates.apply(0.0)
        fitted_options[number] = {(p["question"], p["option"]) for p in evidence.get("parts", ())}
    promises = inputs.list_promises()
    n_earlier = np.searchsorted([to_microseconds(at) for at, _ in promises], time, side="right")
    inherited = np.array([np.nan, *(promise for _, promise in promises)])[n_earlier]
    promise = np.where(np.isnan(own[version]), inherited, own[version])
    if max_risk is not None:
        promise[~np.isnan(promise) | (not promises)] = max_risk
    keys: dict[PartKey, int] = {}

    @cache
    def number_part(number: int, question: str, option: str) -> int:
        has_own = (question, option) in fitted_options[number]
        key = question, inputs.catalog.get_name(question, option) if has_own else None
        return keys.setdefault(key, len(keys))

    parts = map(number_part, version.tolist(), columns["question"], columns["option"])
    answers = ActedAnswers(
        seq=columns["seq"],
        unit=columns["unit"],
        time=time,
        version=version,
        wrong=columns["wrong"],
        reported=columns["reported"],
        reviewed=columns["reviewed"],
        chance=columns["chance"],
        drawn=columns["drawn"],
        part=np.fromiter(parts, np.int64),
        settled=time < to_microseconds(inputs.settled_before or datetime.max),
        promise=promise,
        limit=floor[version] + promise * (ceiling - floor)[version],
    )
    return answers.take(~np.isnan(promise)), list(keys)


def _get_promise(policy: Policy) -> float | None:
    return policy_lookup.parse_rules(policy).max_risk
