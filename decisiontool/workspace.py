"""The Python face of decisiontool: the commands' verbs, as methods."""

from collections.abc import Callable
from functools import wraps
from typing import ParamSpec, TypeVar

from decisiontool.errors import DecisionToolError
from decisiontool.workflows import (
    compare,
    correct,
    demo,
    evaluate,
    export,
    logs,
    profiles,
    report,
    select,
    simulate,
    train,
)
from decisiontool.workflows.context import Context
from decisiontool_store.errors import StoreError

P = ParamSpec("P")
T = TypeVar("T")


def _verb(workflow: Callable[P, T]) -> Callable[P, T]:
    """The store sits below our error classes, so its own are translated here."""

    @wraps(workflow)
    def method(*args: P.args, **kwargs: P.kwargs) -> T:
        try:
            return workflow(*args, **kwargs)
        except StoreError as error:
            raise DecisionToolError(str(error)) from error

    return method


class Workspace(Context):
    """A folder with the store and the heads' weights. Any number of processes may share one.

    Methods return frozen dataclasses whose fields are the commands' JSON keys, and raise
    `DecisionToolError`.
    """

    demo = _verb(demo.demo)
    simulate = _verb(simulate.simulate)
    list_logs = _verb(logs.list_logs)
    use_log = _verb(logs.use_log)
    log_stats = _verb(logs.log_stats)
    export_log = _verb(export.export_log)
    train = _verb(train.train)
    select = _verb(select.select)
    evaluate_all = _verb(evaluate.evaluate_all)
    evaluate_predictions = _verb(evaluate.evaluate_predictions)
    evaluate = _verb(evaluate.evaluate)
    correct = _verb(correct.correct)
    report = _verb(report.report)
    compare = _verb(compare.compare)
    list_profiles = _verb(profiles.list_profiles)
    check_profile = _verb(profiles.check_profile)
