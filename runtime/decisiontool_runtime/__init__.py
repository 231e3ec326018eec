"""Answers decision requests offline, from a folder that `decisiontool runs export --runtime` wrote.

`load`, the `DecisionRuntime` that it returns, and the errors are public. The rest is internal:
decisiontool itself predicts and routes through it, and it may change in any release.
"""

from pathlib import Path
from typing import TYPE_CHECKING

from decisiontool_runtime.errors import DecisionToolError, InputError, ModelError

if TYPE_CHECKING:
    from decisiontool_runtime.export.runtime import DecisionRuntime

__all__ = ["DecisionToolError", "InputError", "ModelError", "load"]


def load(folder: str | Path, *, log: str | Path | None = None) -> "DecisionRuntime":
    """Load an exported head with its policy.

    Args:
        folder: A folder that `decisiontool runs export HEAD DIR --runtime` wrote.
        log: A JSON Lines file to append each decision to. `decisiontool log import` reads it.

    Raises:
        ModelError: The folder is incomplete or changed, or a newer release wrote it.
        InputError: The log can't be written.
    """
    # Imported here, so that decisiontool's `--help` doesn't load NumPy.
    from decisiontool_runtime.export.runtime import DecisionRuntime

    return DecisionRuntime(
        Path(folder).expanduser(), None if log is None else Path(log).expanduser()
    )
