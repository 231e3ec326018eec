"""What the views share: the workspace, the heads that are picked, and what was read so far."""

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

_SECONDS_PER_TRY = 0.2
_SECONDS_PER_TURN = 0.0002


class WorkCancelledError(Exception):
    """Nobody wants the result any more."""


class DashboardSession:
    def __init__(self, context: Context, split: str | None) -> None:
        context.flushes_inbox, context.lock_timeout = False, _SECONDS_PER_TRY
        # After each query, a thread that holds the store waits this long for the one that draws.
        sys.setswitchinterval(_SECONDS_PER_TURN)
        self.context, self.split = context, split
        self.board: Leaderboard | None = None
        self.marked: list[str] = []
        self.current: str | None = None
        self.proposed_threshold: float | None = None
        """A threshold that one view hands to another."""
        self._evaluations: dict[str, Evaluation] = {}
        self._shape = lru_cache(64)(
            lambda key: inspection.load_curves(context, self._evaluations[key])
        )
        self._rows = lru_cache(8)(
            lambda key: inspection.load_records(context, self._evaluations[key])
        )

    def switch_log(self, log: str) -> None:
        self.context.log, self.board, self.current, self.marked = log, None, None, []

    def set_board(self, board: Leaderboard) -> None:
        self.board = board
        # Another process may change the current log, but not the one that is on the screen.
        self.context.log = board.log.name if board.log else None
        self.marked = [name for name in self.marked if name in board.entries]
        if self.current not in board.entries:
            self.current = next(
                (e.name for e in board.best_entries(1)), next(iter(board.entries), None)
            )

    @property
    def shown_heads(self) -> list[LeaderboardEntry]:
        """The marked heads, or else the one under the cursor."""
        entries = self.board.entries if self.board else {}
        return [entries[name] for name in self.marked or [self.current or ""] if name in entries]

    @property
    def titles(self) -> list[str]:
        """In the order that gives each head the same marker in every plot."""
        return [entry.title for entry in self.shown_heads]

    def load_all_curves(self) -> dict[str, EvaluationCurves]:
        return {entry.title: self.load_curves(entry) for entry in self.evaluated_heads}

    @property
    def evaluated_heads(self) -> list[LeaderboardEntry]:
        return [entry for entry in self.shown_heads if entry.evaluation]

    @property
    def focused_head(self) -> LeaderboardEntry | None:
        """The one that a view looks into, where it can't show them all."""
        judged = self.evaluated_heads
        return next((e for e in judged if e.name == self.current), judged[0] if judged else None)

    def focus_next(self) -> None:
        """Among the marked heads, or else among all that were judged."""
        every = self.board.entries.values() if self.board else ()
        names = [e.name for e in (self.evaluated_heads if self.marked else every) if e.evaluation]
        now = self.focused_head.name if self.focused_head else None
        if names:
            self.current = names[(names.index(now) + 1) % len(names) if now in names else 0]

    def load_curves(self, entry: LeaderboardEntry) -> EvaluationCurves:
        return self._shape(self._key(entry))

    def load_records(self, entry: LeaderboardEntry) -> EvaluationRecords:
        return self._rows(self._key(entry))

    def _key(self, entry: LeaderboardEntry) -> str:
        assert entry.evaluation is not None
        self._evaluations[entry.evaluation.evaluation_id] = entry.evaluation
        return entry.evaluation.evaluation_id


def retry_while_busy(work: Callable[[], T]) -> T:
    """In a worker: try until the store is free. Short tries let the dashboard quit at once."""
    worker = get_current_worker()
    while not worker.is_cancelled:
        try:
            return work()
        except Exception as error:
            if not is_store_busy(error):
                raise
    raise WorkCancelledError
