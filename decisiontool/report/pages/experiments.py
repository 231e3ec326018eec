"""Pages about studies: `sweep` and `report --study`."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from decisiontool.errors import format_count
from decisiontool.report import formatting as fmt
from decisiontool.report.blocks import Cell, Column, PageBlock, Table, label
from decisiontool.report.pages import diagnosis, labels

if TYPE_CHECKING:
    from decisiontool.experiments.study_tables import StudyMetric, StudyReport, StudyRow, StudyTable
    from decisiontool.experiments.sweep import StudySummary, SweepResult

_LEGEND = (
    "Figures are means over seeds, with their (range). A paired difference or a single seed has a "
    "[95% interval]. `better` and `worse` need three seeds on each side, and ranges that don't "
    "overlap."
)


def describe_studies(summaries: Sequence[StudySummary]) -> Iterator[PageBlock]:
    yield Table(
        "",
        [label("study"), Column("cells", essential=True), label("description")],
        [[study.name, str(study.cells), study.description] for study in summaries],
    )


def describe_sweep(result: SweepResult) -> Iterator[PageBlock]:
    for check in result.gates:
        if not check.passed:
            yield from labels.describe_data_check(check)
    if not result.passed:
        yield (
            f"{result.study} is stopped. Fix the data, or change the study's file: set "
            "drop_duplicates = true for shared texts, or raise leak_margin if a leak is intended."
        )
        return
    listed = [cell for cell in result.cells if result.dry_run or cell.status == "failed"]
    if listed:
        axes = ("profile", "draw", "flip", "n", "variant", "seed")
        varied = [a for a in axes if len({getattr(cell, a) for cell in result.cells}) > 1]
        yield Table(
            "",
            Column.texts(*varied, "learner", "status"),
            [
                [
                    *(
                        _format_axis_value(axis, getattr(cell, axis))
                        for axis in (*varied, "learner")
                    ),
                    cell.error or {"skipped": "finished", "pending": "to run"}[cell.status],
                ]
                for cell in listed
            ],
        )
    cells = f"{result.study} has {format_count(len(result.cells), 'cell')}"
    if result.dry_run:
        yield f"{cells}: {result.skipped:,} finished, {result.pending:,} to run. Its data passes."
    else:
        yield (
            f"{cells}: {result.done:,} run in {result.seconds:,.0f} s, {result.skipped:,} finished "
            f"already, {result.failed:,} failed."
        )


def _format_axis_value(axis: str, value: object) -> str:
    if axis == "profile":
        return Path(str(value)).name.removesuffix(".toml")
    return "" if value is None else f"{value:g}" if axis == "flip" else str(value)


def describe_study_reports(results: Sequence[StudyReport]) -> Iterator[PageBlock]:
    for result in results:
        yield f"Study {result.study}. {result.description}".strip()
        for table in result.tables:
            yield from _describe_table(table)
        if result.unfinished:
            yield (
                f"{result.unfinished:,} of {format_count(result.cells, 'cell')} have no results, "
                "and are left out. Run the sweep again to finish only those cells."
            )
        for split, count in result.left_out.items():
            questions = format_count(count, "question")
            yield f"Up to {questions} of {split} were too long or trained a head, and are left out."
        yield from (f"A cell failed: {failure}" for failure in result.failures)
    yield _LEGEND


def _describe_table(table: StudyTable) -> Iterator[PageBlock]:
    def format_arm(row: StudyRow) -> list[str]:
        return [_format_axis_value(axis, getattr(row.arm, axis)) for axis in table.axes]

    if table.columns:
        columns = Column.texts(*table.axes) + Column.numbers("seeds")
        columns += [
            Column(format_column_title(c), essential=not i) for i, c in enumerate(table.columns)
        ]
        rows: list[list[Cell | str]] = [
            [
                *format_arm(row),
                str(len(row.seeds) or ""),
                *map(_format_figure, row.figures, table.columns),
            ]
            for row in [row for row in table.rows if any(row.figures)] or table.rows
        ]
        yield Table(table.title, columns, rows, foldable=True)
    for row in table.rows:
        if row.rewards:
            suffix = f" ({', '.join(format_arm(row))})" if len(table.rows) > 1 else ""
            yield diagnosis.tabulate_logit_shifts(table.title + suffix, row.rewards)


def format_column_title(column: Mapping[str, Any]) -> str:
    if column["title"]:
        return str(column["title"])
    parts = [column["kind"], fmt.format_metric_name(column["metric"])]
    if column["on"]:
        parts.append("on " + "+".join(split.rpartition(":")[2] for split in column["on"]))
    if column["head"] != "selected":
        parts.append({"last": "at last step", "temperature": "with T"}[column["head"]])
    for change in column["against"]:
        values = (str(v) if k in ("learner", "profile") else f"{k} {v}" for k, v in change.items())
        parts.append(f"vs {', '.join(values)}")
    return " ".join(filter(None, parts))


def _format_figure(figure: StudyMetric | None, column: Mapping[str, Any]) -> Cell:
    if figure is None:
        return Cell("")
    metric, sign = column["metric"], "+" if column["against"] else ""
    detail = fmt.format_bounds(figure.low, figure.high, metric, sign)
    low, high = (fmt.format_number(end, metric, sign) for end in (figure.min, figure.max))
    if not detail and figure.min is not None and low != high:
        detail = f"({low}{' to ' if figure.min < 0 else '-'}{high})"
    value = fmt.format_number(figure.value, metric, sign)
    return Cell(value, f"{detail} {figure.verdict or ''}".strip())
