"""Writes results as JSON or CSV for other programs. No number is rounded."""

import math
from collections.abc import Sequence
from dataclasses import asdict, is_dataclass
from datetime import date
from typing import TYPE_CHECKING, Any

from decisiontool.data import spreadsheet
from decisiontool_runtime.parsing import json_values

if TYPE_CHECKING:
    from decisiontool.evaluation.comparison.paired_metrics import ComparisonResult
    from decisiontool.evaluation.comparison.results_table import EvaluationReport
    from decisiontool.experiments.study_tables import StudyReport


def to_json(result: object) -> str:
    return json_values.dump(_to_json_value(result), indent=2) + "\n"


def _to_json_value(value: Any) -> Any:
    if is_dataclass(value) and not isinstance(value, type):
        value = asdict(value)
    if isinstance(value, dict):
        return {key: _to_json_value(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_to_json_value(item) for item in value]
    if isinstance(value, date):
        return value.isoformat().replace("+00:00", "Z")
    return None if isinstance(value, float) and not math.isfinite(value) else value


def report_to_csv(report: "EvaluationReport") -> str:
    """Return one row for each evaluation, with NAME, NAME_low and NAME_high for each metric."""
    from decisiontool.stats.metrics import METRICS

    suffixes = {"value": "", "low": "_low", "high": "_high"}
    figures = {name + suffix: (name, key) for name in METRICS for key, suffix in suffixes.items()}
    rows = [
        row
        | {column: row["metrics"].get(name, {}).get(key) for column, (name, key) in figures.items()}
        for row in _to_json_value([*report.evaluations, *report.estimates])
    ]
    identity = ["head", "run_id", "learner", "profile", "trained_on", "seed", "split", "n"]
    return "".join(spreadsheet.format_csv_lines([*identity, *figures], rows))


def studies_to_csv(reports: Sequence["StudyReport"]) -> str:
    """Return one row for each figure of each table."""
    from decisiontool.report.pages.experiments import format_column_title

    rows = []
    for report, table in ((study, table) for study in reports for table in study.tables):
        for row in table.rows:
            identity = {"study": report.study, "table": table.title, **vars(row.arm)}
            for column, figure in zip(table.columns, row.figures, strict=True):
                if figure is not None:
                    rows.append(identity | {"figure": format_column_title(column), **vars(figure)})
            for shift in map(asdict, row.rewards):
                name = f"{shift.pop('reward')} {shift.pop('kind')}"
                rows += [identity | {"figure": f"{name} {k}", "value": v} for k, v in shift.items()]
    header = list(dict.fromkeys(key for row in rows for key in row))
    return "".join(spreadsheet.format_csv_lines(header, rows))


def comparison_to_csv(comparison: "ComparisonResult") -> str:
    """Return one row for each metric."""
    identity = {name: getattr(comparison, name) for name in ("first", "second", "split", "n")}
    rows = [
        {
            **identity,
            "metric": name,
            **{f"first_{key}": value for key, value in vars(gap.first).items()},
            **{f"second_{key}": value for key, value in vars(gap.second).items()},
            "difference": gap.value,
            **{key: getattr(gap, key) for key in ("low", "high", "verdict", "reason")},
        }
        for name, gap in comparison.metrics.items()
    ]
    return "".join(spreadsheet.format_csv_lines(list(rows[0]), rows))
