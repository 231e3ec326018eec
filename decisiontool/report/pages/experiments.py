"""Pages about studies: `sweep` and `report --study`."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from decisiontool.errors import format_count
from decisiontool.report import formatting
from decisiontool.report.blocks import Cell, Column, PageBlock, Table, label
from decisiontool.report.pages import diagnosis, labels

if TYPE_CHECKING:
    from decisiontool.experiments.study_tables import StudyMetric, StudyReport, StudyRow, StudyTable
    from decisiontool.experiments.sweep import StudySummary, SweepResult

_LEGEND = (
    "Means over seeds, with their (range). A difference is paired, and has a [95% interval], as a "
    "single seed does. `better` and `worse` need three seeds a side with ranges apart."
)


def describe_studies(summaries: Sequence[StudySummary]) -> Iterator[PageBlock]:
    yield Table(
        "",
        [label("study"), Column("cells", essential=True), label("description")],
        [[each.name, str(each.cells), each.description] for each in summaries],
    )


def describe_sweep(result: SweepResult) -> Iterator[PageBlock]:
    for checked in result.gates:
        if not checked.passed:
            yield from labels.describe_data_check(checked)
    if not result.passed:
        yield (
            f"{result.study} is stopped. Mend the data. Or, in the study's file, set "
            "drop_duplicates = true for shared texts, or raise leak_margin if a leak is meant."
        )
        return
    shown = [cell for cell in result.cells if result.dry_run or cell.status == "failed"]
    if shown:
        axes = ("profile", "draw", "flip", "n", "variant", "seed")
        varied = [a for a in axes if len({getattr(cell, a) for cell in result.cells}) > 1]
        yield Table(
            "",
            [*map(label, [*varied, "learner", "status"])],
            [
                [
                    *(_coordinate(axis, getattr(cell, axis)) for axis in (*varied, "learner")),
                    cell.error or {"skipped": "finished", "pending": "to run"}[cell.status],
                ]
                for cell in shown
            ],
        )
    cells = f"{result.study} has {format_count(len(result.cells), 'cell')}"
    if result.dry_run:
        yield f"{cells}: {result.skipped:,} finished, {result.pending:,} to run. Its gates pass."
    else:
        yield (
            f"{cells}: {result.done:,} run in {result.seconds:,.0f} s, {result.skipped:,} finished "
            f"already, {result.failed:,} failed."
        )


def _coordinate(axis: str, value: object) -> str:
    if axis == "profile":
        return Path(str(value)).name.removesuffix(".toml")
    return "" if value is None else f"{value:g}" if axis == "flip" else str(value)


def describe_study_reports(results: Sequence[StudyReport]) -> Iterator[PageBlock]:
    for result in results:
        yield f"Study {result.study}. {result.description}".strip()
        for table in result.tables:
            yield from _table(table)
        if result.unfinished:
            yield (
                f"{result.unfinished:,} of {format_count(result.cells, 'cell')} have no results, and "
                "are left out. Running the sweep again makes only those."
            )
        for split, count in result.left_out.items():
            yield f"Up to {format_count(count, 'question')} of {split} were too long, and are left out."
        yield from (f"A cell failed: {failure}" for failure in result.failures)
    yield _LEGEND


def _table(table: StudyTable) -> Iterator[PageBlock]:
    def names(row: StudyRow) -> list[str]:
        return [_coordinate(axis, getattr(row.arm, axis)) for axis in table.axes]

    if table.columns:
        yield Table(
            table.title,
            [
                *map(label, table.axes),
                Column("seeds", essential=True),
                *(
                    Column(format_column_title(column), essential=not i)
                    for i, column in enumerate(table.columns)
                ),
            ],
            [
                [
                    *names(row),
                    str(len(row.seeds) or ""),
                    *map(_cell, row.figures, table.columns),
                ]
                for row in table.rows
                if any(row.figures) or not any(any(each.figures) for each in table.rows)
            ],
            foldable=True,
        )
    for row in table.rows:
        if row.rewards:
            about = f" ({', '.join(names(row))})" if len(table.rows) > 1 else ""
            yield diagnosis.tabulate_logit_shifts(table.title + about, row.rewards)


def format_column_title(column: Mapping[str, Any]) -> str:
    if column["title"]:
        return str(column["title"])
    parts = [column["kind"], formatting.format_metric_name(column["metric"])]
    if column["on"]:
        parts.append("on " + "+".join(split.rpartition(":")[2] for split in column["on"]))
    if column["head"] != "selected":
        parts.append({"last": "at last step", "temperature": "with T"}[column["head"]])
    for change in column["against"]:
        named = (str(v) if k in ("learner", "profile") else f"{k} {v}" for k, v in change.items())
        parts.append(f"vs {', '.join(named)}")
    return " ".join(filter(None, parts))


def _cell(figure: StudyMetric | None, column: Mapping[str, Any]) -> Cell:
    if figure is None:
        return Cell("")
    metric, sign = column["metric"], "+" if column["against"] else ""

    def shown(value: float | None) -> str:
        return formatting.format_number(value, metric, sign)

    detail = ""
    if figure.low is not None:
        detail = f"[{shown(figure.low)}, {shown(figure.high)}]"
    elif figure.min is not None and shown(figure.min) != shown(figure.max):
        detail = f"({shown(figure.min)}{' to ' if figure.min < 0 else '-'}{shown(figure.max)})"
    return Cell(shown(figure.value), f"{detail} {figure.verdict or ''}".strip())
