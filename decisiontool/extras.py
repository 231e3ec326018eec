"""Checks that optional dependencies are installed."""

from importlib.util import find_spec

from decisiontool.errors import DecisionToolError


def require_extra(extra: str, job: str, *modules: str) -> None:
    """Raise an error that says how to install `extra`, if any of `modules` is missing."""
    for module in modules:
        if find_spec(module) is None:
            raise DecisionToolError(
                f"{job} needs the extra `{extra}`, since {module} isn't installed. In "
                f"decisiontool's folder, run: pip install '.[{extra}]'"
            )
