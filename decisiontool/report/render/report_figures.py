"""The report's figures: which there are, and what to run for one that has no data yet."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from matplotlib.figure import Figure

from decisiontool.data import files
from decisiontool.errors import InputError
from decisiontool.report import charts, hints
from decisiontool.report.blocks import Chart
from decisiontool.report.render import plotting

if TYPE_CHECKING:
    from decisiontool.report.report_data import ReportData

_MOST_RECIPES = 30


@dataclass(frozen=True)
class ReportFigure:
    name: str
    caption: str
    draw: Callable[[Figure], None] | None
    hint: str
    """Shown in its place where there is nothing to draw."""


def list_figures(found: ReportData) -> list[ReportFigure]:
    def of(chart: Chart | None, needs_two: bool = False) -> Callable[[Figure], None] | None:
        if chart is None or (needs_two and len(chart.x.ticks or ()) < 2):
            return None
        return partial(plotting.draw_chart, shown=chart, names=recipes * needs_two)

    shapes, points, name = found.head_curves, found.points, found.first.name if found.first else ""
    flip, n = charts.find_fullest_slices(points) if points else (0.0, 0)
    recipes = sorted({point.recipe for point in points})
    counts = found.rows.confusions() if found.rows else None
    logged = found.activity if found.activity and found.activity.over_time else None
    return [
        ReportFigure(
            "risk-coverage",
            "The error rate when only the most confident answers are taken. Lower is better. A "
            "dashed curve is estimated from logged outcomes, with its 95% band.",
            of(charts.build_risk_coverage(shapes) if shapes else None),
            hints.EVALUATE,
        ),
        ReportFigure(
            "reliability",
            f"How often {name} is right at each confidence, before and after any correction, and "
            "how many answers fall in each bin.",
            of(
                charts.build_reliability(found.calibration_curves)
                if found.calibration_curves
                else None
            ),
            hints.EVALUATE,
        ),
        ReportFigure(
            "n-curve",
            "Accuracy as the log grows: means over seeds. A bar is their range; one seed has none.",
            of(charts.build_learning_curve(points, "accuracy", flip), needs_two=True),
            hints.SIZES,
        ),
        ReportFigure(
            "noise-sweep",
            "Accuracy as more outcomes are logged wrongly.",
            of(charts.build_noise_curve(points, "accuracy", n), needs_two=True),
            hints.FLIPS,
        ),
        ReportFigure(
            "seed-ranges",
            "What training's own luck is worth. Ranges that overlap settle nothing.",
            partial(plotting.draw_seed_ranges, points=points[:_MOST_RECIPES]) if points else None,
            hints.SEEDS,
        ),
        ReportFigure(
            "selection",
            "How well each checkpoint explained the held-out rows, and the one that was kept.",
            of(charts.build_selection_curves(found.selection) if found.selection else None),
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
            "What the log itself recorded.",
            of(charts.build_outcome_timeline(logged) if logged else None),
            hints.LOG,
        ),
    ]


def save_figures(every: Sequence[ReportFigure], folder: Path, kind: str) -> list[Path]:
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file. --figures takes a folder.")
    drawn = {
        folder / f"{p.name}.{kind}": plotting.render_image(p.draw, kind) for p in every if p.draw
    }
    if not drawn:
        raise InputError(f"There is nothing to draw yet. {hints.LOG}")
    folder.mkdir(parents=True, exist_ok=True)
    for path, image in drawn.items():
        with files.write_atomically(path) as stream:
            stream.write(image)
    return list(drawn)
