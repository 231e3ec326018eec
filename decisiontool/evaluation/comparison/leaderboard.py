"""Lists a log's heads with their stored results, for the dashboard and the HTML report."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from decisiontool.context import Context, find_optional_log, translate_store_errors
from decisiontool.dotted_keys import flatten_keys
from decisiontool.errors import build_unknown_error
from decisiontool.evaluation.comparison.log_evaluations import LogEvaluations
from decisiontool.evaluation.labelled import results
from decisiontool.labels import labelled_splits
from decisiontool.runs import run_lookup
from decisiontool.runs.training_stats import is_stack
from decisiontool.stats.bootstrap import Estimate
from decisiontool.stats.metrics import LOWER_IS_BETTER, METRICS
from decisiontool_store.logs import Log, list_all
from decisiontool_store.serving import promotions
from decisiontool_store.serving.policies import Policy
from decisiontool_store.tracking import runs
from decisiontool_store.tracking.evaluations import OFF_POLICY, Evaluation
from decisiontool_store.tracking.runs import Run, RunKind, StoredCheckpoint


@dataclass(frozen=True)
class LeaderboardEntry:
    """A head, or another model's predictions."""

    name: str
    run: Run | None
    live: bool
    evaluation: Evaluation | None
    """The evaluation on the board's rows, or else the estimate from logged outcomes."""
    metrics: dict[str, Estimate]

    @property
    def is_estimate(self) -> bool:
        return self.evaluation is not None and self.evaluation.kind == OFF_POLICY

    @property
    def title(self) -> str:
        return f"{self.name} (estimate)" if self.is_estimate else self.name

    def value(self, key: str) -> Any:
        """Return a metric's value, or the `name`, `learner`, `n` or `seed`, or else None."""
        if key in ("learner", "n", "seed"):
            return getattr(self.run, key) if self.run and self.run.learner else None
        estimate = self.metrics.get(key)
        return self.name if key == "name" else estimate.value if estimate else None

    def matches(self, words: str) -> bool:
        pairs = flatten_keys(self.run.settings) if self.run else ()
        facts = [f"{key}={self.value(key)}" for key in ("learner", "n", "seed")]
        facts += [self.name, "live" if self.live else "", self.run.profile if self.run else ""]
        settings = [f"{key}={value}" for key, value in pairs] if "=" in words else []
        text = " ".join(facts + settings).casefold()
        return all(word in text for word in words.casefold().split())


@dataclass(frozen=True)
class Leaderboard:
    log: Log | None
    logs: list[str]
    split: str | None
    splits: list[str]
    """The names of the sets of rows on which any head was evaluated."""
    entries: dict[str, LeaderboardEntry]
    live: str
    policy: Policy

    def list_entries(
        self, words: str = "", by: str | None = None, reverse: bool = False
    ) -> list[LeaderboardEntry]:
        """List the entries that match `words`, sorted by the value `by`.

        Metrics sort best first, and other values ascend. Entries without the value come last.
        """
        matching = [entry for entry in self.entries.values() if entry.matches(words)]
        if by is None:
            return matching[::-1] if reverse else matching
        valued = [entry for entry in matching if entry.value(by) is not None]
        falling = by in METRICS and by not in LOWER_IS_BETTER
        ranked = sorted(valued, key=lambda entry: entry.value(by), reverse=falling != reverse)
        return ranked + [entry for entry in matching if entry.value(by) is None]

    def best_entries(self, limit: int) -> list[LeaderboardEntry]:
        """Return the promoted head, and then the most accurate head of each learner and profile."""

        def rank(entry: LeaderboardEntry) -> tuple[bool, bool]:
            return not (entry.live and entry.name != run_lookup.START), entry.is_estimate

        best: dict[object, LeaderboardEntry] = {}
        for entry in sorted(self.list_entries(by="accuracy"), key=rank):
            if entry.evaluation is not None:
                run = entry.run
                best.setdefault((run.learner, run.profile) if run else entry.name, entry)
        return list(best.values())[:limit]

    def find_correction_pair(
        self, entry: LeaderboardEntry
    ) -> tuple[LeaderboardEntry | None, LeaderboardEntry | None]:
        """Return a head before and after its correction, given either of the two."""
        if entry.run is None:
            return entry, None
        evaluated = [e for e in self.entries.values() if e.run and e.evaluation]
        if entry.run.kind == RunKind.CORRECT:
            parents = (e for e in evaluated if e.run and e.run.run_id == entry.run.parent_id)
            return next(parents, None), entry
        child_key = ("correct", entry.run.run_id)
        children = [e for e in evaluated if e.run and (e.run.kind, e.run.parent_id) == child_key]
        return entry, children[-1] if children else None


def load_leaderboard(
    context: Context, split: str | None = None, *, strict: bool = False
) -> Leaderboard:
    """Load the board for `split`: by default the test split, or else the most evaluated rows.

    An unknown split raises `InputError` if `strict`, and otherwise falls back to the default.
    """
    with context.begin_read() as db:
        log = find_optional_log(db, context.log)
        log_id, log_names = log.log_id if log else None, [other.name for other in list_all(db)]
        stored = LogEvaluations.read(db, log)
        live_id = promotions.list_in_effect(db, log_id)[-1].run_id
        policy = promotions.get_live_policy(db, log_id)
    sets = stored.group_by_rows()
    defaults = [labelled_splits.TEST, *sorted(sets, key=lambda x: -len(sets[x])), OFF_POLICY]
    sets |= {OFF_POLICY: stored.estimates} if stored.estimates else {}
    if split not in sets:
        if strict and split is not None:
            raise build_unknown_error("evaluated split", split, sets)
        split = next((title for title in defaults if title in sets), None)
    evaluated = {e.name: e for e in (*stored.estimates, *sets.get(split or "", ()))}
    listed = {r.name: r for r in stored.runs.values() if r.log_id == log_id or r.run_id == live_id}
    live = stored.runs[live_id].name if live_id in stored.runs else run_lookup.START
    entries = {}
    for name in sorted({**listed, **evaluated}, key=lambda name: name != run_lookup.START):
        evaluation = evaluated.get(name)
        run = listed.get(name) or stored.get_run(evaluated[name])
        metrics = results.read_metrics(evaluation) if evaluation else {}
        entries[name] = LeaderboardEntry(name, run, name == live, evaluation, metrics)
    return Leaderboard(log, log_names, split, list(sets), entries, live, policy)


def check_log_and_split(context: Context, split: str | None) -> None:
    """Refuse an unknown log or split. If neither is named, don't wait for the store."""
    if context.log is not None or split is not None:
        with translate_store_errors():
            load_leaderboard(context, split, strict=True)


def load_selection_curves(
    context: Context, heads: Sequence[Run]
) -> list[tuple[Run, list[StoredCheckpoint]]]:
    """Load each run's checkpoints once, skipping stacks. A correction counts as its parent run."""
    with context.begin_read() as db:
        trained = {r.run_id: r for r in (run_lookup.get_uncorrected_run(db, x) for x in heads)}
        curves = [(run, runs.read_checkpoints(db, run.run_id)) for run in trained.values()]
    return [(run, points) for run, points in curves if points and not is_stack(run)]
