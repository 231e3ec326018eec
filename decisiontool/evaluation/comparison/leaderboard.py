"""A log's heads with their stored results, as the dashboard and the HTML report list them."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from decisiontool.context import Context, begin_read, find_optional_log, translate_store_errors
from decisiontool.dotted_keys import flatten_keys
from decisiontool.errors import build_unknown_error
from decisiontool.evaluation.labelled import results
from decisiontool.labels import labelled_splits
from decisiontool.runs import run_lookup, seed_groups
from decisiontool.runs.training_stats import is_stack
from decisiontool.stats.bootstrap import Estimate
from decisiontool.stats.metrics import LOWER_IS_BETTER, METRICS
from decisiontool_store.logs import Log, list_all
from decisiontool_store.serving import promotions
from decisiontool_store.serving.policies import Policy
from decisiontool_store.tracking import evaluations, runs
from decisiontool_store.tracking.evaluations import OFF_POLICY, Evaluation
from decisiontool_store.tracking.runs import Run, RunKind, StoredCheckpoint


@dataclass(frozen=True)
class LeaderboardEntry:
    """A head, or another model's predictions."""

    name: str
    run: Run | None
    live: bool
    evaluation: Evaluation | None
    """On the board's rows, or else its estimate from logged outcomes."""
    metrics: dict[str, Estimate]

    @property
    def is_estimate(self) -> bool:
        return self.evaluation is not None and self.evaluation.kind == OFF_POLICY

    @property
    def title(self) -> str:
        return self.name + " (estimate)" * self.is_estimate

    def value(self, key: str) -> Any:
        """A metric's, or `name`, `learner`, `n` or `seed`. None where it has none."""
        if key in ("learner", "n", "seed"):
            return getattr(self.run, key) if self.run and self.run.learner else None
        found = self.metrics.get(key)
        return self.name if key == "name" else found.value if found else None

    def matches(self, words: str) -> bool:
        own = flatten_keys(self.run.settings) if self.run else ()
        facts = [f"{key}={self.value(key)}" for key in ("learner", "n", "seed")]
        facts += [self.name, "live" * self.live, self.run.profile if self.run else ""]
        settings = [f"{key}={value}" for key, value in own] if "=" in words else []
        text = " ".join(facts + settings).casefold()
        return all(word in text for word in words.casefold().split())


@dataclass(frozen=True)
class Leaderboard:
    log: Log | None
    logs: list[str]
    split: str | None
    splits: list[str]
    """The sets of rows that any head was judged on."""
    entries: dict[str, LeaderboardEntry]
    live: str
    policy: Policy

    def list_entries(
        self, words: str = "", by: str | None = None, reverse: bool = False
    ) -> list[LeaderboardEntry]:
        """Those that match, the best or the least first. Those that lack the value come last."""
        kept = [entry for entry in self.entries.values() if entry.matches(words)]
        if by is None:
            return kept[::-1] if reverse else kept
        having = [entry for entry in kept if entry.value(by) is not None]
        falling = by in METRICS and by not in LOWER_IS_BETTER
        ranked = sorted(having, key=lambda entry: entry.value(by), reverse=falling != reverse)
        return ranked + [entry for entry in kept if entry.value(by) is None]

    def best_entries(self, most: int) -> list[LeaderboardEntry]:
        """A promoted head first, and then the most accurate of each learner."""

        def rank(entry: LeaderboardEntry) -> tuple[bool, bool]:
            return not (entry.live and entry.name != run_lookup.START), entry.is_estimate

        found: dict[object, LeaderboardEntry] = {}
        for entry in sorted(self.list_entries(by="accuracy"), key=rank):
            if entry.evaluation is not None:
                run = entry.run
                found.setdefault((run.learner, run.profile) if run else entry.name, entry)
        return list(found.values())[:most]

    def find_correction_pair(
        self, entry: LeaderboardEntry
    ) -> tuple[LeaderboardEntry | None, LeaderboardEntry | None]:
        """The head before its correction, and after it, of which `entry` is one."""
        if entry.run is None:
            return entry, None
        judged = [each for each in self.entries.values() if each.run and each.evaluation]
        if entry.run.kind == RunKind.CORRECT:
            parents = (e for e in judged if e.run and e.run.run_id == entry.run.parent_id)
            return next(parents, None), entry
        own = ("correct", entry.run.run_id)
        later = [e for e in judged if e.run and (e.run.kind, e.run.parent_id) == own]
        return entry, later[-1] if later else None


def load_leaderboard(
    context: Context, split: str | None = None, *, strict: bool = False
) -> Leaderboard:
    """On `split`: by default the test split, or else the rows that judged the most heads.

    Unless `strict`, a split that is gone gives way to the default.
    """
    with begin_read(context) as db:
        log = find_optional_log(db, context.log)
        log_id, names = log.log_id if log else None, [each.name for each in list_all(db)]
        labelled, estimated = (evaluations.list_all(db, log_id, k) for k in evaluations.KINDS)
        every, now = runs.list_all(db), promotions.list_in_effect(db, log_id)[-1]
        policy = promotions.get_live_policy(db, log_id)
    by_hash, by_id = seed_groups.group_by_data_hash(labelled), {run.run_id: run for run in every}
    sets = {title: by_hash[key] for key, title in seed_groups.name_evaluation_sets(by_hash).items()}
    sizes = Counter({title: len(own) for title, own in sets.items()})
    sets |= {OFF_POLICY: estimated} if estimated else {}
    if split not in sets:
        if strict and split is not None:
            raise build_unknown_error("evaluated split", split, sets)
        usual = [labelled_splits.TEST, *(title for title, _ in sizes.most_common()), OFF_POLICY]
        split = next((title for title in usual if title in sets), None)
    judged = {each.name: each for each in (*estimated, *sets.get(split or "", ()))}
    listed = {r.name: r for r in every if r.log_id == log_id or r.run_id == now.run_id}
    live = by_id[now.run_id].name if now.run_id in by_id else run_lookup.START
    entries = {}
    for name in sorted(
        [*listed, *(name for name in judged if name not in listed)],
        key=lambda x: (x != run_lookup.START, x not in listed),
    ):
        found = judged.get(name)
        run = listed.get(name) or by_id.get(found.run_id or "" if found else "")
        metrics = results.read_metrics(found) if found else {}
        entries[name] = LeaderboardEntry(name, run, name == live, found, metrics)
    return Leaderboard(log, names, split, list(sets), entries, live, policy)


def check_log_and_split(context: Context, split: str | None) -> None:
    """Refuse an unknown log or split. With neither named, the store isn't waited for."""
    if context.log is not None or split is not None:
        with translate_store_errors():
            load_leaderboard(context, split, strict=True)


def load_selection_curves(
    context: Context, heads: Sequence[Run]
) -> list[tuple[Run, list[StoredCheckpoint]]]:
    """The runs that chose a checkpoint, each once. A correction stands for the run it corrects."""
    with begin_read(context) as db:
        trained = {
            run.run_id: run for run in (run_lookup.get_uncorrected_run(db, each) for each in heads)
        }
        found = [(run, runs.read_checkpoints(db, run.run_id)) for run in trained.values()]
    return [(run, points) for run, points in found if points and not is_stack(run)]
