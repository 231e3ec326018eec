"""Results for programs: JSON, and flat rows for CSV. Nothing is rounded."""

import math
from collections.abc import Sequence
from dataclasses import asdict, is_dataclass
from datetime import date
from typing import TYPE_CHECKING, Any

from decisiontool.data import json_values, spreadsheet

if TYPE_CHECKING:
    from decisiontool.evaluation.comparison.paired_metrics import ComparisonResult
    from decisiontool.evaluation.comparison.results_table import EvaluationReport
    from decisiontool.experiments.study_tables import StudyReport


def to_json(result: object) -> str:
    return json_values.dump(_plain(result), indent=2) + "\n"


def _plain(value: Any) -> Any:
    if is_dataclass(value) and not isinstance(value, type):
        value = asdict(value)
    if isinstance(value, dict):
        return {key: _plain(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(each) for each in value]
    if isinstance(value, date):
        return value.isoformat().replace("+00:00", "Z")
    return None if isinstance(value, float) and not math.isfinite(value) else value


def report_to_csv(report: "EvaluationReport") -> str:
    """One row for each evaluation, with NAME, NAME_low and NAME_high for each metric."""
    from decisiontool.stats.metrics import METRICS

    ends = {"value": "", "low": "_low", "high": "_high"}
    figures = {name + end: (name, key) for name in METRICS for key, end in ends.items()}
    rows = [
        row
        | {column: row["metrics"].get(name, {}).get(key) for column, (name, key) in figures.items()}
        for row in _plain([*report.evaluations, *report.estimates])
    ]
    about = ["head", "run_id", "learner", "profile", "trained_on", "seed", "split", "n"]
    return "".join(spreadsheet.format_csv_lines([*about, *figures], rows))


def studies_to_csv(reports: Sequence["StudyReport"]) -> str:
    """One row for each figure."""
    from decisiontool.report.pages.experiments import format_column_title

    rows = []
    for report, table in ((each, table) for each in reports for table in each.tables):
        for row in table.rows:
            about = {"study": report.study, "table": table.title, **vars(row.arm)}
            for column, figure in zip(table.columns, row.figures, strict=True):
                if figure is not None:
                    rows.append(about | {"figure": format_column_title(column), **vars(figure)})
            for moved in map(asdict, row.rewards):
                name = f"{moved.pop('reward')} {moved.pop('kind')}"
                rows += [about | {"figure": f"{name} {k}", "value": v} for k, v in moved.items()]
    return "".join(
        spreadsheet.format_csv_lines(list(dict.fromkeys(key for r in rows for key in r)), rows)
    )


def comparison_to_csv(comparison: "ComparisonResult") -> str:
    """One row for each metric."""
    about = {name: getattr(comparison, name) for name in ("first", "second", "split", "n")}
    rows = [
        {
            **about,
            "metric": name,
            **{f"first_{key}": value for key, value in vars(gap.first).items()},
            **{f"second_{key}": value for key, value in vars(gap.second).items()},
            "difference": gap.value,
            **{key: getattr(gap, key) for key in ("low", "high", "verdict", "reason")},
        }
        for name, gap in comparison.metrics.items()
    ]
    return "".join(spreadsheet.format_csv_lines(list(rows[0]), rows))
