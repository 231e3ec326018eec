"""Holds the state that the views share: the workspace, the chosen heads and cached data."""

import sys
from collections.abc import Callable
from functools import lru_cache
from typing import TypeVar

from textual.worker import get_current_worker

from decisiontool.context import Context, is_store_busy
from decisiontool.evaluation import inspection
from decisiontool.evaluation.comparison.leaderboard import Leaderboard, LeaderboardEntry
from decisiontool.evaluation.inspection import EvaluationCurves, EvaluationRecords
from decisiontool_store.tracking.evaluations import Evaluation

T = TypeVar("T")

MAX_MARKED = 6

_LOCK_TIMEOUT_SECONDS = 0.2
_THREAD_SWITCH_SECONDS = 0.0002


class WorkCancelledError(Exception):
    """The worker was cancelled before it got a result."""


class DashboardSession:
    def __init__(self, context: Context, split: str | None) -> None:
        context.flushes_inbox, context.lock_timeout = False, _LOCK_TIMEOUT_SECONDS
        # After each query, a worker that holds the store waits up to this long to get the GIL back
        # from the UI thread, so a short interval releases the store sooner.
        sys.setswitchinterval(_THREAD_SWITCH_SECONDS)
        self.context, self.split = context, split
        self.board: Leaderboard | None = None
        self.marked: list[str] = []
        self.current: str | None = None
        self.proposed_threshold: float | None = None
        """The threshold that the Risk tab passes to the Threshold tab."""
        by_id: dict[str, Evaluation] = {}
        self._evaluations = by_id
        self._curves = lru_cache(64)(lambda key: inspection.load_curves(context, by_id[key]))
        self._records = lru_cache(8)(lambda key: inspection.load_records(context, by_id[key]))

    def switch_log(self, log: str) -> None:
        self.context.log, self.board, self.current, self.marked = log, None, None, []

    def set_board(self, board: Leaderboard) -> None:
        self.board = board
        # Keep showing this log, even if another process makes a different log the current one.
        self.context.log = board.log.name if board.log else None
        self.marked = [name for name in self.marked if name in board.entries]
        if self.current not in board.entries:
            best = (entry.name for entry in board.best_entries(1))
            self.current = next(best, next(iter(board.entries), None))

    @property
    def shown_heads(self) -> list[LeaderboardEntry]:
        """The marked heads, or else the one under the cursor."""
        entries = self.board.entries if self.board else {}
        return [entries[name] for name in self.marked or [self.current or ""] if name in entries]

    @property
    def titles(self) -> list[str]:
        """The shown heads' titles, in an order that gives a head the same marker in every plot."""
        return [entry.title for entry in self.shown_heads]

    def load_all_curves(self) -> dict[str, EvaluationCurves]:
        return {entry.title: self.load_curves(entry) for entry in self.evaluated_heads}

    @property
    def evaluated_heads(self) -> list[LeaderboardEntry]:
        return [entry for entry in self.shown_heads if entry.evaluation]

    @property
    def focused_head(self) -> LeaderboardEntry | None:
        """The head to show in a view that has room for only one."""
        evaluated = self.evaluated_heads
        return next(
            (e for e in evaluated if e.name == self.current), evaluated[0] if evaluated else None
        )

    def focus_next(self) -> None:
        """Focus on the next marked head, or with none marked, on the next evaluated head."""
        entries = self.board.entries.values() if self.board else ()
        names = [e.name for e in (self.evaluated_heads if self.marked else entries) if e.evaluation]
        focused = self.focused_head.name if self.focused_head else None
        if names:
            self.current = names[(names.index(focused) + 1) % len(names) if focused in names else 0]

    def load_curves(self, entry: LeaderboardEntry) -> EvaluationCurves:
        return self._curves(self._register(entry))

    def load_records(self, entry: LeaderboardEntry) -> EvaluationRecords:
        return self._records(self._register(entry))

    def _register(self, entry: LeaderboardEntry) -> str:
        assert entry.evaluation is not None
        self._evaluations[entry.evaluation.evaluation_id] = entry.evaluation
        return entry.evaluation.evaluation_id


def retry_while_busy(work: Callable[[], T]) -> T:
    """Retry `work` in a worker until the store is free. Short tries let the app quit at once."""
    worker = get_current_worker()
    while not worker.is_cancelled:
        try:
            return work()
        except Exception as error:
            if not is_store_busy(error):
                raise
    raise WorkCancelledError
