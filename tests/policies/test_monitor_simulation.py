"""Seeded streams through the code of `policy check`, without a store."""

import json
from datetime import datetime, timedelta
from types import SimpleNamespace

import numpy as np

from decisiontool.policies.acted_answers import MonitorInputs, to_microseconds
from decisiontool.policies.risk_monitor import CheckConfig, check_stream
from decisiontool_store.serving.policies import INITIAL_POLICY, Policy
from decisiontool_store.serving.promotions import Promotion

START, WEEK = datetime(2030, 1, 1), timedelta(days=7)


def check(seed, rates, limits=(0.05,), reported=(1, 1), labels=0, options=0):
    """Check answers that err at `rates`, spread over a week for each limit.

    Each week has a new fit on the week before, with a threshold for each of `options`. `reported`
    holds the chances that a success and a failure are reported. A review draws about `labels`.
    """
    random, n = np.random.default_rng(seed), len(rates)
    versions, switches = {1: INITIAL_POLICY}, []
    for week, limit in enumerate(limits):
        time, rules = START + week * WEEK, json.dumps({"max_risk": limit})
        parts = [{"question": "q", "option": o} for o in [*map(str, range(options))] or [None]]
        evidence = {"max_risk": limit, "data_sha256": f"week {week}", "parts": parts}
        evidence["rows_since"] = (time - WEEK).isoformat()
        versions[week + 2] = Policy(week + 2, "p", None, rules, json.dumps(evidence), "", "", time)
        switches.append(Promotion(week + 1, None, week + 2, created_at=time))
    weeks, wrong = (np.arange(n) + 0.5) / n * len(limits), random.random(n) < rates
    known = random.random(n) < np.where(wrong, reported[1], reported[0])
    priority = ~known * np.where(wrong, 1.5, 1) * random.uniform(0.5, 1.5, n)
    chance = np.minimum(1, labels * priority / max(priority.sum(), 1))
    drawn = random.random(n) < chance
    columns = {
        "seq": np.arange(n),
        "unit": np.arange(n),
        "question": ["q"] * n,
        "option": random.integers(options or 1, size=n).astype(str).tolist(),
        "policy_version": weeks.astype(int) + 2,
        "time": to_microseconds(START) + (weeks * WEEK.total_seconds() * 1e6).astype(int),
        "wrong": np.where(known | drawn, wrong, np.nan),
        "reported": known,
        "reviewed": drawn,
        "chance": chance,
        "drawn": drawn,
    }
    spans, live = [(0, n)] if labels else [], versions[len(versions)]
    catalog = SimpleNamespace(get_name=lambda question, option: option)
    inputs = MonitorInputs(columns, spans, versions, switches, live, catalog, None, False)
    return check_stream(inputs, CheckConfig())


def test_streams_at_their_changing_limits_rarely_raise_an_alarm():
    limits = (0.05, 0.2, 0.02, 0.1)
    rates = np.repeat(limits, 250)
    assert sum(bool(check(s, rates, limits, options=3).alarms) for s in range(100)) <= 5


def test_a_bad_stream_raises_an_alarm_though_no_week_has_enough_answers():
    assert all(check(seed, np.full(1040, 0.12), [0.05] * 26).alarms for seed in range(10))


def test_reviews_settle_pending_logs_without_false_alarms():
    def list_verdicts(rate, draws):
        rates = np.full(2000, rate)
        return [check(s, rates, reported=(0.05, 0.15), labels=120).passed for s in range(draws)]

    assert list_verdicts(0.05, 60).count(False) <= 3
    assert list_verdicts(0.01, 20).count(True) >= 18
    bad = list_verdicts(0.2, 20)
    assert bad.count(False) >= 18 and True not in bad
