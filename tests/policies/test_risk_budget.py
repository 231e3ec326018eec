import pytest


@pytest.fixture
def refit(workspace, population, add_head, clock):
    """Imports more of a head's own fully reported decisions, and fits on all of them."""
    logits, sizes = population.draw_logits(2.2), []

    def run(count):
        if count:
            workspace.import_log(population.log(logits.argmax(axis=1), count, sum(sizes)))
        if not sizes:
            add_head("head", logits)
        sizes.append(count)
        return workspace.fit_policy("head", max_risk=0.05)

    return run


def test_fits_on_new_rows_share_a_chance_of_failure_for_90_days(refit, clock):
    assert refit(1000).refits == 0
    assert refit(0).refits == 0
    assert refit(5).refits == 0
    later = refit(200)
    assert later.refits == 1
    clock.advance(days=91)
    afresh = refit(0)
    assert afresh.refits == 0
    assert afresh.coverage > later.coverage


def test_a_failed_fit_counts_unless_it_had_too_few_rows_to_pass(workspace, refit):
    assert refit(30).policy is None
    assert refit(1000).refits == 0
    workspace.import_log(
        [{"state": f"case {i}", "action": "a", "outcome": False} for i in range(99)]
    )
    assert workspace.fit_policy("head", max_risk=0.003).policy is None
    assert refit(200).refits == 2
