"""The contract that every `ServingStore` must meet. Add an implementation to `open_store`."""

import secrets
from dataclasses import replace

import pytest

from decisiontool import InputError
from decisiontool.serving.store import WorkspaceStore
from decisiontool_store import inbox
from decisiontool_store.connection import transaction
from decisiontool_store.errors import StoreError
from decisiontool_store.inbox import InboxDecision, InboxField, InboxOutcome, Receipt
from decisiontool_store.outcomes import EARLY, OutcomeEvent

pytestmark = pytest.mark.usefixtures("trained_workspace")

TIME = "2030-01-01T00:00:00.000000"
QUESTION = ("choice", "null", ["cards", "fraud"], "[null,null]")
FIELD = InboxField("answer", "", QUESTION, [0.9, 0.1], 0.9, "cards", "passed", "act", "cards", 1.0)


@pytest.fixture(params=[WorkspaceStore])
def open_store(request, workspace):
    """Opens a store on the test's log, as another serving process would."""

    def open_store():
        store = request.param(workspace)
        store.refresh_ids(wait=True)
        return store

    return open_store


@pytest.fixture
def store(open_store):
    return open_store()


def read_live(store):
    return store.read_deployment("live", "live", None, validate=False)


def make_entries(store, *receipts):
    """Returns an entry for each (id, receipt)."""
    live = read_live(store)
    run, version = store.open_log(live.head), live.policy.version
    decision = InboxDecision(
        "", "", '"pin"', TIME, run.run_id, run.weights_sha256, version, [FIELD]
    )
    return [(replace(decision, token=secrets.token_hex(8), id=id), r) for id, r in receipts]


def test_a_change_of_head_or_policy_changes_the_stamp_and_the_deployment(store, workspace):
    live, stamp = read_live(store), store.read_change_stamp()
    assert (live.head_name, live.policy.version) == ("first", 1)
    assert live.catalog.list_active_names("answer") == ["billing", "cards", "fraud", "travel"]
    store.append_decisions(make_entries(store, ("a", None)))
    assert store.read_change_stamp() == stamp

    workspace.select("second", promote=True, force=True)
    assert stamp != (stamp := store.read_change_stamp())
    workspace.set_policy(changes={"threshold": 0.5}, activate=True)
    assert stamp != store.read_change_stamp()
    live = read_live(store)
    assert (live.head_name, live.policy.version) == ("second", 2)


def test_only_validation_refuses_another_heads_policy(store, workspace):
    version = workspace.fit_policy("second", max_risk=0.3, split="unlogged").policy
    deployment = store.read_deployment("first", version, None, validate=False)
    assert (deployment.is_policy_compatible, deployment.policy_owner) == (False, "second")
    with pytest.raises(InputError, match="second"):
        store.read_deployment("first", version, None, validate=True)


def test_a_new_log_is_created_only_when_it_is_opened(open_store, workspace):
    workspace.log = "new"
    store = open_store()
    deployment = store.read_deployment("first", "live", None, validate=False)
    assert (deployment.log, len(workspace.list_logs())) == (None, 1)
    assert store.open_log(deployment.head).name == "first"
    assert [log.name for log in workspace.list_logs()] == ["tickets", "new"]


def test_a_retry_gets_the_first_receipt_from_any_process_even_after_a_flush(open_store, workspace):
    one, other = open_store(), open_store()
    first, second = Receipt("x", {"n": 1}), Receipt("y", {"n": 2})
    assert one.append_decisions(make_entries(one, ("a", first), ("a", second))) == [None, first]
    one.flush(1)
    other.refresh_ids(wait=False)
    assert not other.is_id_taken("a")
    assert other.append_decisions(make_entries(other, ("a", second), ("b", second))) == [
        first,
        None,
    ]
    assert workspace.verify_audit().records == 2


def test_an_id_with_no_receipt_is_taken(store):
    assert not store.is_id_taken("generated")
    store.append_decisions(make_entries(store, ("generated", None)))
    store.flush(2)
    store.refresh_ids(wait=False)
    (earlier,) = store.append_decisions(make_entries(store, ("generated", Receipt("x", {}))))
    assert earlier.digest != "x"
    store.flush(1)
    store.refresh_ids(wait=False)
    assert store.is_id_taken("generated")


@pytest.mark.parametrize("flushed", [False, True])
def test_an_outcome_finds_its_decision_before_and_after_a_flush(store, workspace, flushed):
    store.append_decisions(make_entries(store, ("a", None)))
    if flushed:
        store.flush(1)
    matcher, checked = store.load_matcher({"a", "unknown"}, read_live(store).catalog)
    known, unknown = matcher.match_all([OutcomeEvent(id, "", "", True) for id in ("a", "unknown")])
    assert checked
    assert known.status != EARLY == unknown.status
    store.append_outcomes([InboxOutcome("a", "", "", True, None, None, TIME)])
    assert workspace.show_decision("a").fields[0].outcome is True


def test_serving_goes_on_while_a_command_holds_the_workspace(store, workspace):
    entries, catalog = make_entries(store, ("a", Receipt("x", {}))), read_live(store).catalog
    with transaction(workspace.path, write=True):
        store.read_change_stamp()
        store.refresh_ids(wait=False)
        assert not store.is_id_taken("a")
        assert store.append_decisions(entries) == [None]
        matcher, _ = store.load_matcher({"a"}, catalog)
        assert matcher.match(OutcomeEvent("a", "", "", False)).status != EARLY
        store.append_outcomes([InboxOutcome("a", "", "", False, None, None, TIME)])
        store.flush(1)
    assert workspace.show_decision("a").fields[0].outcome is False


def test_a_removed_log_takes_nothing_more(store, workspace):
    entries = make_entries(store, ("a", None))
    workspace.remove_log("tickets")
    with pytest.raises(StoreError, match="removed"):
        store.append_decisions(entries)


def test_a_new_store_flushes_only_if_a_waiting_decision_offers_a_new_option(open_store, workspace):
    ((known, _), (new, _)) = make_entries(store := open_store(), ("a", None), ("b", None))
    store.append_decisions([(known, None)])
    open_store()
    assert inbox.count_entries(workspace.path) == 1

    field = replace(FIELD, asked=("choice", "null", ["cards", "Loans"], "[null,null]"))
    store.append_decisions([(replace(new, fields=[field]), None)])
    assert read_live(open_store()).catalog.find_option("answer", "loans").option_id == "Loans"
