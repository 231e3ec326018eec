"""Silences the logging and progress bars of the Hugging Face Hub's libraries."""

import logging
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager


@contextmanager
def silence_hub() -> Iterator[None]:
    """Hide the Hub's retry notices, so that a failure reaches the user as a single message.

    Download bars are still shown when standard error is a terminal.
    """
    from huggingface_hub.utils.tqdm import (
        are_progress_bars_disabled,
        disable_progress_bars,
        enable_progress_bars,
    )

    with ExitStack() as undo:
        for logger in map(logging.getLogger, ("huggingface_hub", "datasets")):
            undo.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.CRITICAL)
        if not sys.stderr.isatty() and not are_progress_bars_disabled():
            disable_progress_bars()
            undo.callback(enable_progress_bars)
        yield
