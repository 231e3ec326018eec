from datetime import datetime

import duckdb
import pytest

from decisiontool.logs.option_catalog import make_stored_choice
from decisiontool_store import counts, interactions, logs, migrator, outcome_matching, outcomes

MONDAY, TUESDAY = datetime(2026, 3, 2), datetime(2026, 3, 3)


@pytest.fixture
def db():
    with duckdb.connect() as db:
        migrator.upgrade(db, migrator.load_migrations())
        logs.create(db, "one", simulated=False, settings={})
        yield db


def ask(db, id="t", action="a", log=1, **more):
    row = interactions.NewInteraction(
        id, "q", "", make_stored_choice("abc"), '"hi"', action, **more
    )
    return interactions.append(db, log, [row])


def tell(db, outcome=None, id="t", dated=False, log=1, **more):
    event = outcomes.OutcomeEvent(id, "q", "", outcome, **more)
    added = outcomes.append(db, log, [event], dated_on_receipt=dated)
    outcome_matching.match_early_outcomes(db, log)
    return added


def resolved(db, **more):
    (row,) = interactions.read(db, 1, **more)
    return row.action, row.outcome, row.correction


def test_an_interaction_is_pending_and_its_propensity_unknown_until_told(db):
    ask(db)
    (row,) = interactions.read(db, 1)
    assert (row.outcome, row.propensity) == (None, None)
    assert interactions.read(db, 1, answered=True) == []
    assert counts.count_totals(db, 1)[:4] == (1, 0, 0, 1)


def test_the_same_key_is_stored_once_but_logs_are_apart(db):
    assert [ask(db), ask(db), ask(db, log=2)] == [1, 0, 1]
    tell(db, True, log=2)
    assert resolved(db) == ("a", None, None)
    assert db.execute("SELECT count(*) FROM states").fetchall() == [(1,)]


def test_an_outcome_sent_twice_counts_once(db):
    ask(db)
    assert [tell(db, True, dated=True), tell(db, True, dated=True)] == [1, 0]


def test_the_later_event_wins_whichever_arrives_first_and_both_stay(db):
    ask(db)
    tell(db, False, event_time=TUESDAY)
    tell(db, True, event_time=MONDAY)
    assert resolved(db) == ("a", False, None)
    assert db.execute("SELECT count(*) FROM outcomes").fetchall() == [(2,)]


def test_at_equal_times_the_later_arrival_wins(db):
    ask(db)
    tell(db, False, event_time=MONDAY)
    tell(db, True, event_time=MONDAY)
    assert resolved(db) == ("a", True, None)


def test_a_null_never_overwrites(db):
    ask(db)
    tell(db, True, event_time=MONDAY)
    tell(db, None, event_time=TUESDAY)
    tell(db, None, event_time=TUESDAY, action="a")
    assert resolved(db) == ("a", True, None)


@pytest.mark.parametrize("seen_before", [True, False])
def test_an_old_export_never_undoes_a_revision(db, seen_before):
    ask(db)
    if seen_before:
        tell(db, True)
    tell(db, False, dated=True)
    tell(db, True)
    assert resolved(db) == ("a", False, None)


def test_an_outcome_may_come_before_its_interaction(db):
    tell(db, False)
    assert outcomes.count_orphans(db, 1) == 1
    ask(db)
    assert (outcomes.count_orphans(db, 1), resolved(db)) == (0, ("a", False, None))


@pytest.mark.parametrize(("correction", "outcome"), [("a", True), ("b", False)])
def test_a_correction_alone_implies_the_outcome(db, correction, outcome):
    ask(db)
    tell(db, not outcome, event_time=MONDAY)
    tell(db, correction=correction, event_time=TUESDAY)
    assert resolved(db) == ("a", outcome, correction)


@pytest.mark.parametrize(("outcome", "kept"), [(True, None), (False, "b")])
def test_a_correction_goes_only_if_a_later_outcome_contradicts_it(db, outcome, kept):
    ask(db)
    tell(db, correction="b", event_time=MONDAY)
    tell(db, outcome, event_time=TUESDAY)
    assert resolved(db) == ("a", outcome, kept)


def test_a_reported_outcome_beats_a_later_inferred_one(db):
    ask(db)
    tell(db, False, event_time=MONDAY)
    tell(db, True, event_time=TUESDAY, inferred=True)
    assert resolved(db) == ("a", False, None)


def test_an_override_takes_the_outcome_and_loses_the_propensity(db):
    ask(db, propensity=0.8, recommendation="a")
    tell(db, True, action="b")
    (row,) = interactions.read(db, 1)
    assert (row.action, row.outcome, row.propensity) == ("b", True, None)


def test_a_recommendation_is_never_credited_with_an_outcome(db):
    ask(db, action=None, recommendation="a", route="shadow")
    tell(db, True)
    assert resolved(db) == (None, None, None)


def test_a_cutoff_gives_the_outcomes_as_they_stood(db):
    ask(db)
    tell(db, True)
    then = outcomes.read_latest_arrival(db)
    tell(db, False, dated=True)
    assert (resolved(db, cutoff=then)[1], resolved(db)[1]) == (True, False)


@pytest.mark.parametrize("propensity", [0.0, -0.1, 1.5, float("nan"), float("inf")])
def test_an_impossible_propensity_cannot_be_stored(db, propensity):
    assert ask(db, id="fine", propensity=1.0) == 1
    with pytest.raises(duckdb.ConstraintException):
        ask(db, propensity=propensity)


def test_a_log_reads_in_time_order(db):
    ask(db, id="late", time=TUESDAY)
    ask(db, id="early", time=MONDAY)
    assert [row.id for row in interactions.read(db, 1)] == ["early", "late"]
