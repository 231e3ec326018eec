"""When `select --promote` lets a head go live."""

import pytest


@pytest.fixture
def corrected_log(workspace, population):
    """1,500 rows from people who are right 96% of the time, and whose errors are corrected."""

    def add(n=1500, start=0):
        rows = population.log(population.draw_logits(3).argmax(axis=1), n, start)
        workspace.import_log(row | {"correction": population.label(row["state"])} for row in rows)

    add()
    return add


@pytest.fixture
def offer(workspace, add_head, population, corrected_log):
    """Adds a head, fits its policy, and tries to promote the two together."""

    def run(name, skill, max_risk=0.05, **keywords):
        add_head(name, population.draw_logits(skill))
        fit = workspace.fit_policy(name, max_risk=max_risk)
        return workspace.select(name, promote=True, policy=fit.policy, **keywords)

    return run


def test_a_head_that_is_worse_than_the_logger_goes_live_only_with_a_limit(workspace, offer):
    assert offer("strict", 2, require="better").refused
    assert workspace.select("strict", promote=True).refused
    result = workspace.select("strict", promote=True, policy="latest")
    assert (result.verdict, result.against, result.promoted) == ("worse", "logger", True)


def test_a_policy_that_was_set_by_hand_shows_no_limit(workspace, offer):
    offer("head", 2, require="better")
    changes = {"threshold": 0.5, "max_risk": 0.05}
    version = workspace.set_policy(changes=changes, head="head").policy
    assert workspace.select("head", promote=True, policy=version).refused


def test_a_sound_live_pair_gives_way_only_to_one_that_takes_more(offer):
    assert offer("first", 2).promoted
    assert "still holds" in offer("weaker", 1.7).refused
    assert offer("stronger", 2.4).promoted


def test_a_live_policy_with_a_looser_limit_doesnt_block_a_stricter_one(offer):
    assert offer("loose", 2, max_risk=0.15).promoted
    assert offer("strict", 1.9, max_risk=0.05).promoted


def test_a_live_policy_that_later_rows_refute_doesnt_block_its_successor(
    workspace, population, add_head, corrected_log, offer
):
    logits = population.draw_logits(2.4)
    logits[1500:] = 3 * population.draw_logits(1)[1500:]
    add_head("stale", logits)
    workspace.select(promote=True, policy=workspace.fit_policy(max_risk=0.05).policy)
    corrected_log(300, start=1500)
    result = offer("fresh", 1.8)
    assert (result.verdict, result.promoted) == ("worse", True)


def test_acting_without_a_limit_takes_more_than_beating_a_head_that_had_one(
    workspace, population, add_head, offer
):
    assert offer("first", 1.8).promoted
    add_head("second", population.draw_logits(2.4))
    result = workspace.select("second", promote=True, policy=1)
    assert (result.against, result.promoted) == ("logger", False)


def test_a_review_settles_a_comparison_with_about_the_labels_that_were_asked_for(
    workspace, population, add_head
):
    workspace.import_log(population.log(population.draw_logits(2).argmax(axis=1), 1500))
    add_head("head", population.draw_logits(2.5))
    refused = workspace.select(promote=True)
    assert (refused.verdict, refused.promoted) == ("unresolved", False)
    assert refused.labels_wanted <= 50
    population.review(workspace, 2 * refused.labels_wanted, purpose="accuracy")
    assert workspace.select(promote=True).verdict == "better"
