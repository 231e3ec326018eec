"""The quick ways to hash an audit record, checked against `json.dumps`."""

import hashlib
import json
from dataclasses import replace
from math import inf, nan

import numpy as np
import pytest

from decisiontool import Workspace
from decisiontool_store import logs
from decisiontool_store.audit import encoding
from decisiontool_store.connection import transaction
from decisiontool_store.inbox import InboxDecision, InboxField
from decisiontool_store.serving import audit_chain, decisions, link_checks
from decisiontool_store.serving.policies import INITIAL_POLICY

SPREAD = 10 ** np.random.default_rng(0).uniform(-12, 0, 3000)
FLOATS = [
    *SPREAD.tolist(),
    *SPREAD.astype(np.float32).tolist(),
    *(float(f"{digits}e-{power}") for digits in (0, 1, 2, 1.5, 9.99) for power in range(330)),
]
QUESTION = ("choice", "null", ["a", "b"], "[null,null]")
FIELD = InboxField("answer", "", QUESTION, [0.9, 0.1], 0.9, "a", "passed", "act", "a", 1.0)
DECISION = InboxDecision(
    "",
    "",
    '"pin"',
    "2026-01-02T03:04:05.000000",
    "run",
    "",
    1,
    [],
    policy_sha256=INITIAL_POLICY.sha256,
)


def dump(value):
    return json.dumps(value, separators=(",", ":"))


@pytest.mark.parametrize(
    "values",
    [FLOATS, [2.0**power for power in range(-1074, 1024)], [], [-1e-5, 0.5], [None], [nan, -1e-6]],
    ids=range(6),
)
def test_probabilities_are_written_as_json_dumps_writes_them(values):
    assert encoding._is_respelling_exact()
    assert encoding.encode_probabilities(values) == dump(values)


def test_records_have_the_documented_hash_and_sql_confirms_all_but_odd_ones(tmp_path):
    text = 'é "日本" \\ 😀\n/'
    usual = [
        replace(FIELD, probabilities=FLOATS, confidence=1e-5, threshold=1.0, tbd=2.5e-7),
        replace(FIELD, question=text, label=text, action=text, suggestion=text),
        replace(FIELD, route="defer", action=None, propensity=None),
    ]
    odd = [replace(FIELD, probabilities=[nan, inf]), replace(FIELD, question="\x1f\x7f")]
    added = [
        replace(DECISION, token=str(number), id=f"{text}{number}", fields=[field])
        for number, field in enumerate(usual + odd)
    ]
    with transaction(tmp_path, write=True) as db:
        log_id = logs.create(db, "default", simulated=False, settings={}).log_id
        audit_chain.append(db, log_id, added)
        links = decisions.read_links(db, log_id, 0, 5)
        checks = link_checks.read_page(db, log_id, 0, 5)
    for link in links:
        names = [*audit_chain.HASHED_COLUMNS, *(["suggestion"] if link["suggestion"] else [])]
        assert link["hash"] == hashlib.sha256(dump([link[n] for n in names]).encode()).hexdigest()
    assert [check.hash_agrees for check in checks] == [True, True, True, False, False]
    result = Workspace(tmp_path).verify_audit()
    assert (result.passed, result.records) == (True, 5)

    with transaction(tmp_path, write=True) as db:
        db.execute("UPDATE audit SET probabilities = [NULL, 0.1] WHERE link = 5")
    result = Workspace(tmp_path).verify_audit()
    assert (result.link, result.problem) == (5, "was altered")
