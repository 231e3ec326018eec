"""Turns the results of each domain package into tables and paragraphs.

A module is imported when it is first used as `pages.NAME`, because `--help` must not load NumPy.
"""

from importlib import import_module
from typing import TYPE_CHECKING

__all__ = [
    "artifacts",
    "diagnosis",
    "evaluation",
    "experiments",
    "labels",
    "learning",
    "logs",
    "monitoring",
    "off_policy",
    "options",
    "policies",
    "runs",
    "serving",
    "training",
]

if TYPE_CHECKING:
    from decisiontool.report.pages import (
        artifacts,
        diagnosis,
        evaluation,
        experiments,
        labels,
        learning,
        logs,
        monitoring,
        off_policy,
        options,
        policies,
        runs,
        serving,
        training,
    )
else:

    def __getattr__(name):
        if name not in __all__:
            raise AttributeError(name)
        return import_module(f"{__name__}.{name}")
