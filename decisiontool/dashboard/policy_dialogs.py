"""Asks for a name, a reason and a confirmation, and then saves thresholds as a policy."""

from functools import partial
from typing import Any

from decisiontool.dashboard.dialogs import ConfirmDialog, FormDialog
from decisiontool.dashboard.view import View, run_in_background, show_notice
from decisiontool.evaluation.comparison.leaderboard import LeaderboardEntry
from decisiontool.policies.manual_thresholds import OperatingPoint, check_can_save, save_thresholds
from decisiontool.policies.policy_versions import PolicySummary
from decisiontool.report.pages import thresholds
from decisiontool_runtime.routing.rules import Rules


def prompt_to_save(
    view: View[Any], entry: LeaderboardEntry, rules: Rules, point: OperatingPoint
) -> None:
    board = view.board
    save = partial(save_thresholds, view.session.context, board, entry, rules)

    def write(name: str, reason: str, activate: bool) -> None:
        on_error = partial(show_notice, view, severity="error", title="Not saved")
        run_in_background(view, "save", partial(save, name, reason, activate), announce, on_error)

    def announce(saved: PolicySummary) -> None:
        show_notice(view, thresholds.format_saved_policy(saved, entry), "information", "Saved")

    def confirm(reason: str, name: str) -> ConfirmDialog:
        check_can_save(entry, name, reason)
        choices = {"Save a draft": partial(write, name, reason, False)}
        if entry.live:
            choices["Save and activate"] = partial(write, name, reason, True)
        proposal = thresholds.format_proposal(entry, name, reason, rules, point)
        return ConfirmDialog("Save this policy?", proposal, choices)

    about = "A version never changes once it is saved. You will be asked to confirm."
    fields = {"Reason": "", "Name": board.policy.name}
    view.app.push_screen(FormDialog("New policy version", about, fields, confirm))
