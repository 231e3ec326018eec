"""Lists the report's figures, with a caption for each and a hint for one that has no data."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from matplotlib.figure import Figure

from decisiontool.data import files
from decisiontool.errors import InputError
from decisiontool.report import charts, hints
from decisiontool.report.blocks import Chart
from decisiontool.report.render import plotting

if TYPE_CHECKING:
    from decisiontool.report.report_data import ReportData

_MAX_RECIPES = 30


@dataclass(frozen=True)
class ReportFigure:
    name: str
    caption: str
    draw: Callable[[Figure], None] | None
    hint: str
    """What to run to get the data. The report shows this if `draw` is None."""


def list_figures(data: ReportData) -> list[ReportFigure]:
    def plot(build: Callable[[Any], Chart], source: object) -> Callable[[Figure], None] | None:
        return partial(plotting.draw_chart, chart=build(source)) if source else None

    def plot_sweep(chart: Chart) -> Callable[[Figure], None] | None:
        has_two_points = len(chart.x.ticks or ()) >= 2
        return partial(plotting.draw_chart, chart=chart, names=recipes) if has_two_points else None

    points, name = data.points, data.first.name if data.first else ""
    flip, n = charts.find_fullest_slices(points) if points else (0.0, 0)
    recipes = sorted({point.recipe for point in points})
    counts = data.rows.confusions() if data.rows else None
    activity = data.activity if data.activity and data.activity.over_time else None
    figures = [
        ReportFigure(
            "risk-coverage",
            "The error rate when only the most confident answers are taken. Lower is better. A "
            "dashed curve is estimated from logged outcomes, with its 95% band.",
            plot(charts.build_risk_coverage, data.head_curves),
            hints.EVALUATE,
        ),
        ReportFigure(
            "reliability",
            f"How often {name} is right at each confidence, before and after any correction, and "
            "how many answers fall in each bin.",
            plot(charts.build_reliability, data.calibration_curves),
            hints.EVALUATE,
        ),
        ReportFigure(
            "n-curve",
            "Mean accuracy as the log grows. A bar shows the range over several seeds.",
            plot_sweep(charts.build_learning_curve(points, "accuracy", flip)),
            hints.SIZES,
        ),
        ReportFigure(
            "noise-sweep",
            "Accuracy as more outcomes are logged wrongly.",
            plot_sweep(charts.build_noise_curve(points, "accuracy", n)),
            hints.FLIPS,
        ),
        ReportFigure(
            "seed-ranges",
            "How much accuracy varies by seed. Overlapping ranges don't show a difference.",
            partial(plotting.draw_seed_ranges, points=points[:_MAX_RECIPES]) if points else None,
            hints.SEEDS,
        ),
        ReportFigure(
            "selection",
            "How well each checkpoint explained the held-out rows, and the one that was kept.",
            plot(charts.build_selection_curves, data.selection),
            hints.TRAIN,
        ),
        ReportFigure(
            "confusion",
            f"What {name} answered for each right option, where that is known.",
            partial(plotting.draw_confusion_matrix, counts=counts) if counts else None,
            hints.EVALUATE,
        ),
        ReportFigure(
            "outcomes",
            "The outcomes that the log recorded, over time.",
            plot(charts.build_outcome_timeline, activity),
            hints.LOG,
        ),
    ]
    if data.bill and data.bill.curve:
        caption = "How well the cascade answers as it calls its language model more often."
        figures.insert(
            0, ReportFigure("cost", caption, plot(charts.build_cost_curve, data.bill), "")
        )
    return figures


def save_figures(data: ReportData, folder: Path, kind: str) -> list[Path]:
    """Save each figure that has data as an "svg" or "png" file, and return the paths."""
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file. --figures takes a folder.")
    images = {
        folder / f"{figure.name}.{kind}": plotting.render_image(figure.draw, kind)
        for figure in list_figures(data)
        if figure.draw
    }
    if not images:
        raise InputError(f"There is nothing to draw yet. {hints.LOG}")
    folder.mkdir(parents=True, exist_ok=True)
    for path, image in images.items():
        with files.write_atomically(path) as stream:
            stream.write(image)
    return list(images)
