"""Pages about what a workspace keeps."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from decisiontool.errors import format_count, join_names
from decisiontool.report.blocks import Column, PageBlock, Table, label

if TYPE_CHECKING:
    from decisiontool.runs.maintenance import BackupResult, PruneResult, RemoveResult, RunSummary


def describe_runs(summaries: Sequence[RunSummary]) -> Iterator[PageBlock]:
    if not summaries:
        yield "There are no runs yet."
        return
    words = [Column(title, numeric=False) for title in ("made (UTC)", "learner", "profile", "id")]
    yield Table(
        "",
        [label("run"), Column("n"), *words],
        [
            [
                *(
                    run.name + " (live)" * run.live,
                    f"{run.n:,}",
                    f"{run.created_at:%Y-%m-%d %H:%M}",
                ),
                *(run.learner or "", run.profile, run.run_id),
            ]
            for run in summaries
        ],
    )


def format_removal_target(result: RemoveResult) -> str:
    if result.log is None:
        return join_names(result.runs)
    return (
        f"the log {result.log}, with {format_count(result.interactions, 'interaction')}, its audit "
        f"records and {format_count(len(result.runs), 'run')}"
    )


def describe_prune(result: PruneResult) -> Iterator[PageBlock]:
    yield (
        f"Deleted {format_count(result.checkpoints, 'checkpoint')} and "
        f"{format_count(result.interrupted, 'unfinished run')}, freeing {result.bytes / 1e6:,.1f} MB."
    )


def describe_backup(result: BackupResult) -> Iterator[PageBlock]:
    yield (
        f"Copied the store and {format_count(result.runs, 'run')} to {result.path} "
        f"({result.bytes / 1e6:,.1f} MB)."
    )
