from datetime import datetime

import duckdb
import pytest

from decisiontool.logs.option_catalog import make_stored_choice
from decisiontool_store import counts, interactions, logs, migrator, outcome_matching, outcomes

MONDAY, TUESDAY = datetime(2026, 3, 2), datetime(2026, 3, 3)


@pytest.fixture(scope="module")
def store():
    with duckdb.connect() as db:
        migrator.upgrade(db, migrator.load_migrations())
        logs.create(db, "one", simulated=False, settings={})
        yield db


@pytest.fixture
def db(store):
    """A transaction on a store with one empty log. It is never committed."""
    with store.cursor() as db:
        db.begin()
        yield db


def add_row(db, id="t", action="a", log=1, **more):
    row = interactions.NewInteraction(
        id, "q", "", make_stored_choice("abc"), '"hi"', action, **more
    )
    return interactions.append(db, log, [row])


def add_outcome(db, outcome=None, id="t", dated=False, log=1, **more):
    event = outcomes.OutcomeEvent(id, "q", "", outcome, **more)
    added = outcomes.append(db, log, [event], dated_on_receipt=dated)
    outcome_matching.match_early_outcomes(db, log)
    return added


def resolve(db, **more):
    (row,) = interactions.read(db, 1, **more)
    return row.action, row.outcome, row.correction


def test_an_interaction_is_pending_and_its_propensity_unknown_until_reported(db):
    add_row(db)
    (row,) = interactions.read(db, 1)
    assert (row.outcome, row.propensity) == (None, None)
    assert interactions.read(db, 1, answered=True) == []
    assert counts.count_totals(db, 1)[:4] == (1, 0, 0, 1)


def test_the_same_key_is_stored_once_but_logs_are_apart(db):
    assert [add_row(db), add_row(db), add_row(db, log=2)] == [1, 0, 1]
    add_outcome(db, True, log=2)
    assert resolve(db) == ("a", None, None)
    assert db.execute("SELECT count(*) FROM states").fetchall() == [(1,)]


def test_an_outcome_sent_twice_counts_once(db):
    add_row(db)
    assert [add_outcome(db, True, dated=True), add_outcome(db, True, dated=True)] == [1, 0]


def test_the_later_event_wins_whichever_arrives_first_and_both_stay(db):
    add_row(db)
    add_outcome(db, False, event_time=TUESDAY)
    add_outcome(db, True, event_time=MONDAY)
    assert resolve(db) == ("a", False, None)
    assert db.execute("SELECT count(*) FROM outcomes").fetchall() == [(2,)]


def test_at_equal_times_the_later_arrival_wins(db):
    add_row(db)
    add_outcome(db, False, event_time=MONDAY)
    add_outcome(db, True, event_time=MONDAY)
    assert resolve(db) == ("a", True, None)


def test_a_null_never_overwrites(db):
    add_row(db)
    add_outcome(db, True, event_time=MONDAY)
    add_outcome(db, None, event_time=TUESDAY)
    add_outcome(db, None, event_time=TUESDAY, action="a")
    assert resolve(db) == ("a", True, None)


@pytest.mark.parametrize("seen_before", [True, False])
def test_an_old_export_never_undoes_a_revision(db, seen_before):
    add_row(db)
    if seen_before:
        add_outcome(db, True)
    add_outcome(db, False, dated=True)
    add_outcome(db, True)
    assert resolve(db) == ("a", False, None)


def test_an_outcome_may_come_before_its_interaction(db):
    add_outcome(db, False)
    assert outcomes.count_orphans(db, 1) == 1
    add_row(db)
    assert (outcomes.count_orphans(db, 1), resolve(db)) == (0, ("a", False, None))


@pytest.mark.parametrize(("correction", "outcome"), [("a", True), ("b", False)])
def test_a_correction_alone_implies_the_outcome(db, correction, outcome):
    add_row(db)
    add_outcome(db, not outcome, event_time=MONDAY)
    add_outcome(db, correction=correction, event_time=TUESDAY)
    assert resolve(db) == ("a", outcome, correction)


@pytest.mark.parametrize(("outcome", "kept"), [(True, None), (False, "b")])
def test_a_correction_goes_only_if_a_later_outcome_contradicts_it(db, outcome, kept):
    add_row(db)
    add_outcome(db, correction="b", event_time=MONDAY)
    add_outcome(db, outcome, event_time=TUESDAY)
    assert resolve(db) == ("a", outcome, kept)


def test_a_reported_outcome_beats_a_later_inferred_one(db):
    add_row(db)
    add_outcome(db, False, event_time=MONDAY)
    add_outcome(db, True, event_time=TUESDAY, inferred=True)
    assert resolve(db) == ("a", False, None)


def test_an_override_takes_the_outcome_and_loses_the_propensity(db):
    add_row(db, propensity=0.8, recommendation="a")
    add_outcome(db, True, action="b")
    (row,) = interactions.read(db, 1)
    assert (row.action, row.outcome, row.propensity) == ("b", True, None)


def test_a_recommendation_is_never_credited_with_an_outcome(db):
    add_row(db, action=None, recommendation="a", route="shadow")
    add_outcome(db, True)
    assert resolve(db) == (None, None, None)


def test_a_cutoff_gives_the_outcomes_as_they_stood(db):
    add_row(db)
    add_outcome(db, True)
    then = outcomes.read_latest_arrival(db)
    add_outcome(db, False, dated=True)
    assert (resolve(db, cutoff=then)[1], resolve(db)[1]) == (True, False)


@pytest.mark.parametrize("propensity", [0.0, -0.1, 1.5, float("nan"), float("inf")])
def test_an_impossible_propensity_cannot_be_stored(db, propensity):
    assert add_row(db, id="fine", propensity=1.0) == 1
    with pytest.raises(duckdb.ConstraintException):
        add_row(db, propensity=propensity)


def test_a_log_reads_in_time_order(db):
    add_row(db, id="late", time=TUESDAY)
    add_row(db, id="early", time=MONDAY)
    assert [row.id for row in interactions.read(db, 1)] == ["early", "late"]
