import csv
import json
from pathlib import Path

import pytest

from decisiontool import InputError


def test_an_outcome_belongs_to_the_action_and_not_to_the_recommendation(
    deployed_workspace, cli, exported
):
    request = json.dumps({"id": "s", "state": "my invoice charge"})
    answer = json.loads(cli("decide", "--shadow", stdin=request).stdout)["answers"]["answer"]
    fields = {key: answer[key] for key in ("choice", "route", "would", "action", "propensity")}
    assert list(fields.values()) == ["billing", "shadow", "act", None, None]
    assert "give the action" in cli("log", "outcome", "s", "right", code=2).stderr
    cli("log", "outcome", "s", "right", "--action", "cards")
    row = exported()[-1]
    assert (row["action"], row["outcome"], row["recommendation"]) == ("cards", True, "billing")
    shown = " ".join(cli("audit", "show", "s").stdout.split())
    assert "would have acted" in shown and "cards was taken" in shown
    assert deployed_workspace.check_policy().parts == []
    assert deployed_workspace.replay_policy().changed == 0
    assert deployed_workspace.verify_audit().passed
    for flags in (["--no-log"], ["--explore", "0.1"]):
        cli("decide", "text", "--shadow", *flags, code=2)


def test_the_report_counts_verdicts_from_the_other_systems_export(deployed_workspace, cli):
    done = [
        *[("billing", True, None)] * 4,
        ("billing", False, "cards"),
        *[("cards", None, "billing")] * 3,
        *[("cards", True, None)] * 2,
        ("fraud", None, "cards"),
        ("fraud", False, None),
        ("fraud", None, None),
    ]
    with pytest.raises(InputError, match="decide --shadow"):
        deployed_workspace.shadow_report()
    deployed_workspace.decider(shadow=True).decide(
        {"id": f"s{i}", "state": "my invoice charge please today"} for i in range(14)
    )
    rows = [
        {"id": f"s{i}", "state": "x", "action": a, "outcome": o, "correction": c}
        for i, (a, o, c) in enumerate(done)
    ]
    assert deployed_workspace.import_log(rows).outcomes_added == 13
    assert deployed_workspace.import_log(rows).outcomes_added == 0
    report = deployed_workspace.shadow_report(output="differ.csv")
    assert (report.n, report.awaiting_action, report.heads) == (14, 1, ["first"])
    assert list(vars(report.agreed).values()) == [5, 4, 1, 0]
    assert list(vars(report.disagreed).values()) == [8, 3, 2, 1, 1, 1]
    accuracies = (report.other_accuracy, report.head_accuracy_low, report.head_accuracy_high)
    assert [(each.count, each.of) for each in accuracies] == [(6, 12), (7, 12), (8, 12)]
    assert (report.risk.count, report.risk.of) == (4, 11)
    # Three of the 14 answers are unjudged: Wilson's low end for 4 errors, and high end for 7.
    assert (report.risk.low, report.risk.high) == pytest.approx((0.117, 0.732), abs=0.001)
    assert [(p.recommendation, p.action, p.n) for p in report.pairs] == [
        ("billing", "cards", 5),
        ("billing", "fraud", 3),
    ]
    assert len(list(csv.DictReader(Path("differ.csv").read_text().splitlines()))) == 8
    assert "between 58.3% and 66.7%" in " ".join(cli("log", "shadow").stdout.split())
    deployed_workspace.assume(one_right=False, random_outcomes=True)
    several = deployed_workspace.shadow_report()
    # Only a failure of the recommended option itself is now an error, and 12 rows have outcomes.
    assert (several.risk.count, several.risk.of, several.head_accuracy_high.count) == (1, 8, 11)
    assert (several.risk.low, several.risk.high) == pytest.approx((0.015, 0.680), abs=0.001)
    deployed_workspace.assume(one_right=True)
    assert deployed_workspace.train(learner="caps-brier", settings={"train.steps": 1}).n == 612
    # A stack also learns from the one pick that has no outcome.
    stack = deployed_workspace.train(settings={"train.folds": 2})
    assert (stack.n, stack.pending) == (613, 1)
