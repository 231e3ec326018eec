"""Runs an encoder's ONNX graph on onnxruntime, and reads the tokenizer that is saved beside it."""

import json
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from threading import Lock
from typing import Any, Literal, NamedTuple, Self, TypeAlias

import numpy as np
from tokenizers import Tokenizer

from decisiontool_runtime.arrays import Matrix
from decisiontool_runtime.engine.parallel import map_runs
from decisiontool_runtime.errors import ModelError, shorten_error

GraphPrecision: TypeAlias = Literal["int8", "float32"]
TokenInputs: TypeAlias = Mapping[str, Sequence[int]]
"""The model's inputs for one text or pair, such as `input_ids`."""

DESCRIPTION_FILE, TOKENIZER_FILE = "graph.json", "tokenizer.json"

_SLOW_FUSIONS = ["SkipLayerNormFusion"]
"""Measured on AVX2: a run takes 7% longer with this fused kernel than with its two parts."""


class LoadedTokenizer(NamedTuple):
    """A tokenizer that its receiver may change, with the model's own limit."""

    tokenizer: Tokenizer
    max_length: int
    truncation_side: Literal["left", "right"]


def import_onnxruntime() -> Any:
    # Official builds send telemetry unless this variable is set before they load.
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    return onnxruntime


class Graph:
    """A graph that maps one sequence of tokens to one vector. Any thread may run it.

    An int8 graph scales its activations by their range over the whole run. Each sequence therefore
    gets a run of its own, so that its vector never depends on the other sequences.
    """

    def __init__(self, folder: Path, precision: GraphPrecision) -> None:
        self.folder, self.precision = folder, precision
        self._session: Any = None
        self._lock = Lock()

    def __deepcopy__(self, memo: object) -> Self:
        """A graph never changes, so the copies of a head share it."""
        return self

    @property
    def files(self) -> list[Path]:
        """The files that the graph needs. The `.data` file holds the weights."""
        model = f"{self.precision}.onnx"
        return [self.folder / x for x in (DESCRIPTION_FILE, TOKENIZER_FILE, model, f"{model}.data")]

    @cached_property
    def _description(self) -> dict[str, Any]:
        with self._report_damage():
            return dict(json.loads((self.folder / DESCRIPTION_FILE).read_bytes()))

    @property
    def size(self) -> int:
        return int(self._description["size"])

    @property
    def max_length(self) -> int:
        return int(self._description["max_length"])

    @property
    def truncation_side(self) -> Literal["left", "right"]:
        return "left" if self._description["truncation_side"] == "left" else "right"

    @property
    def input_names(self) -> list[str]:
        return list(self._description["inputs"])

    def load_tokenizer(self) -> LoadedTokenizer:
        with self._report_damage():
            tokenizer = Tokenizer.from_file(str(self.folder / TOKENIZER_FILE))
        return LoadedTokenizer(tokenizer, self.max_length, self.truncation_side)

    def run(self, sequences: Sequence[TokenInputs]) -> Matrix:
        """Return [sequences, size], using every core."""
        session, names = self._open_session(), self.input_names

        def run_one(inputs: TokenInputs) -> Any:
            return session.run(None, {x: np.array([inputs[x]], np.int64) for x in names})[0]

        try:
            return np.concatenate(map_runs(run_one, sequences))
        except Exception as error:
            if not type(error).__module__.startswith("onnxruntime"):
                raise
            raise ModelError(
                f"The encoder in {self.folder} failed: {shorten_error(error)}. Check that "
                "head.max_tokens is within the model's limit."
            ) from error

    def _open_session(self) -> Any:
        with self._lock:
            if self._session is None:
                onnxruntime = import_onnxruntime()
                options = onnxruntime.SessionOptions()
                # Threads take a sequence each, which is faster than sharing one short sequence.
                options.intra_op_num_threads = options.inter_op_num_threads = 1
                # Both of these keep memory for every length of input that they have seen.
                options.enable_cpu_mem_arena = options.enable_mem_pattern = False
                options.log_severity_level = 4  # Failures are raised, so they needn't be printed.
                path = self.folder / f"{self.precision}.onnx"
                with self._report_damage():
                    self._session = onnxruntime.InferenceSession(
                        str(path),
                        options,
                        providers=["CPUExecutionProvider"],
                        disabled_optimizers=_SLOW_FUSIONS,
                    )
            return self._session

    @contextmanager
    def _report_damage(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            raise ModelError(
                f"The converted encoder in {self.folder} is damaged: {shorten_error(error)}. "
                "Delete that folder, or export the head again."
            ) from error
