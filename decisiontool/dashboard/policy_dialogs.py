"""Saving thresholds as a policy: a name and a reason, a confirmation, and then the write."""

from collections.abc import Callable
from functools import partial
from typing import Any

from decisiontool.dashboard.dialogs import ConfirmDialog, FormDialog
from decisiontool.dashboard.view import View, run_in_background
from decisiontool.escaping import escape_controls
from decisiontool.evaluation.comparison.leaderboard import LeaderboardEntry
from decisiontool.policies import manual_thresholds
from decisiontool.policies.manual_thresholds import OperatingPoint
from decisiontool.policies.policy_versions import PolicySummary
from decisiontool.report.pages import thresholds
from decisiontool.routing.rules import Rules


def prompt_to_save(
    view: View[Any], entry: LeaderboardEntry, rules: Rules, reading: OperatingPoint
) -> None:
    board = view.session.board
    assert board is not None

    def write(name: str, reason: str, activate: bool) -> None:
        work = partial(
            manual_thresholds.save_thresholds,
            view.session.context,
            board,
            entry,
            rules,
            name,
            reason,
            activate,
        )
        run_in_background(view, "save", work, done, failed)

    def done(saved: PolicySummary) -> None:
        view.notify(
            escape_controls(thresholds.format_saved_policy(saved, entry)),
            title="Saved",
            markup=False,
            timeout=15,
        )

    def failed(why: str) -> None:
        view.notify(
            escape_controls(why), title="Not saved", severity="error", markup=False, timeout=15
        )

    def confirm(reason: str, name: str) -> ConfirmDialog:
        manual_thresholds.check_can_save(entry, name, reason)
        choices: dict[str, Callable[[], None]] = {
            "Save a draft": partial(write, name, reason, False)
        }
        if entry.live:
            choices["Save and activate"] = partial(write, name, reason, True)
        return ConfirmDialog(
            "Save this policy?",
            thresholds.format_proposal(entry, name, reason, rules, reading),
            choices,
        )

    about = "A version never changes once it is saved. You will be asked to confirm."
    view.app.push_screen(
        FormDialog("New policy version", about, {"Reason": "", "Name": board.policy.name}, confirm)
    )
