"""Calls to the Hugging Face Hub, without its own bars and retry notices."""

import logging
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager


@contextmanager
def silence_hub() -> Iterator[None]:
    """A failure then reaches the user as our one message. Download bars stay on a terminal."""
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
