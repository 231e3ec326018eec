"""Pages about what a workspace keeps."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from decisiontool.errors import counted, listed
from decisiontool.report.blocks import Block, Column, Table, label

if TYPE_CHECKING:
    from decisiontool.workflows.housekeeping import BackedUp, Pruned, Removed, RunSummary


def runs(summaries: Sequence[RunSummary]) -> Iterator[Block]:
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


def what_goes(result: Removed) -> str:
    if result.log is None:
        return listed(result.runs)
    return (
        f"the log {result.log}, with {counted(result.interactions, 'interaction')}, its audit "
        f"records and {counted(len(result.runs), 'run')}"
    )


def pruned(result: Pruned) -> Iterator[Block]:
    yield (
        f"Deleted {counted(result.checkpoints, 'checkpoint')} and "
        f"{counted(result.interrupted, 'unfinished run')}, freeing {result.bytes / 1e6:,.1f} MB."
    )


def backed_up(result: BackedUp) -> Iterator[Block]:
    yield (
        f"Copied the store and {counted(result.runs, 'run')} to {result.path} "
        f"({result.bytes / 1e6:,.1f} MB)."
    )
