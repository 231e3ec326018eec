"""Converts a torch model to ONNX graphs in float32 and int8, and checks both against the model."""

import json
import logging
import shutil
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from threading import Lock
from typing import Any

import numpy as np
import torch
from tokenizers import Tokenizer
from torch import Tensor, nn

from decisiontool.errors import ModelError, shorten_error
from decisiontool.learning.encoders.probe_texts import PROBE_TEXTS
from decisiontool.learning.inference import fixed_seed
from decisiontool.provenance import sync_file
from decisiontool_runtime.arrays import Matrix
from decisiontool_runtime.engine.graph import (
    DESCRIPTION_FILE,
    TOKENIZER_FILE,
    Graph,
    import_onnxruntime,
)

_OPSET = 20
_MAX_FLOAT32_ERROR = 1e-4
_MAX_PROBE_TOKENS = 512
_NO_LIMIT = 2**31
_MACHINE_ERRORS = (OSError, MemoryError, ImportError)
"""These say nothing about the model, so they aren't recorded as its failure to convert."""
_EXPORT_LOCK = Lock()
"""The exporter keeps its state in globals, so one process converts one model at a time."""


@dataclass(frozen=True)
class TraceableModel:
    """A model as a function from one unpadded sequence to one vector."""

    model: Any
    """The transformers model whose weights `run` uses."""
    tokenizer: Any
    run: Callable[[dict[str, Tensor]], Tensor]
    """Maps inputs of shape [1, tokens] to [1, size]."""
    split_output: Callable[[Matrix], list[Matrix]]
    """Gives the parts of the outputs as a head uses them. Each must stay close in int8."""
    reads_pairs: bool = False


class _Traced(nn.Module):
    def __init__(self, source: TraceableModel, names: Sequence[str]) -> None:
        super().__init__()
        self.model, self._run, self._names = source.model, source.run, names

    def forward(self, *inputs: Tensor) -> Tensor:
        return self._run(dict(zip(self._names, inputs, strict=True)))


def convert(load: Callable[[], TraceableModel], folder: Path, *, quantize: bool = True) -> None:
    """Write the graphs into `folder`, or else a description that says why that is impossible."""
    draft = folder.with_name(f"{folder.name}.draft")
    shutil.rmtree(draft, ignore_errors=True)
    draft.mkdir(parents=True)
    try:
        # Loading may initialise unused weights, which must not move a training's random state.
        with _EXPORT_LOCK, fixed_seed(0), torch.no_grad(), _silence_libraries():
            source = load()
            try:
                description = _write_graphs(source, draft, quantize)
            except _MACHINE_ERRORS:
                raise
            except Exception as error:
                for path in draft.iterdir():
                    path.unlink()
                description = {"failure": shorten_error(error)}
        (draft / DESCRIPTION_FILE).unlink(missing_ok=True)
        sizes = {path.name: path.stat().st_size for path in sorted(draft.iterdir())}
        _write_description(draft, description | {"file_sizes": sizes})
        for path in draft.iterdir():
            # onnx makes its weight files private, but other users may share the cache.
            shutil.copymode(draft / DESCRIPTION_FILE, path)
            sync_file(path)
        shutil.rmtree(folder, ignore_errors=True)
        draft.rename(folder)
    except ImportError as error:
        raise ModelError(
            f"A library that converts models to ONNX can't be loaded: {shorten_error(error)}. "
            'Install decisiontool again, or set head.engine = "torch".'
        ) from error
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _write_graphs(source: TraceableModel, folder: Path, quantize: bool) -> dict[str, Any]:
    """Return the description. It has an `int8_error` only if there is an int8 graph."""
    import_onnxruntime()
    import onnx

    tokenizer = Tokenizer.from_str(source.tokenizer.backend_tokenizer.to_str())
    tokenizer.no_padding()
    tokenizer.no_truncation()
    tokenizer.save(str(folder / TOKENIZER_FILE), pretty=False)
    has_types = source.reads_pairs and "token_type_ids" in source.tokenizer.model_input_names
    names = ["input_ids", "token_type_ids"] if has_types else ["input_ids"]
    probes = _tokenize_probes(source, names)
    inputs = [tuple(torch.tensor([probe[name]]) for name in names) for probe in probes]
    source.model.set_attn_implementation("eager")  # This gives the fewest nodes.
    traced, path = _Traced(source, names).eval(), folder / "float32.onnx"
    expected = torch.cat([traced(*tensors) for tensors in inputs]).numpy()
    description: dict[str, Any] = {
        "size": expected.shape[1],
        "inputs": names,
        "max_length": int(min(source.tokenizer.model_max_length, _NO_LIMIT)),
        "truncation_side": source.tokenizer.truncation_side,
    }
    _write_description(folder, description)

    (scratch := folder / "traced").mkdir()
    try:
        torch.onnx.export(
            traced,
            inputs[0],
            str(scratch / "model.onnx"),
            input_names=names,
            dynamic_axes={name: {1: "tokens"} for name in names},
            opset_version=_OPSET,
            dynamo=False,
        )
        model = onnx.load(scratch / "model.onnx")
    finally:
        shutil.rmtree(scratch)
    # Weights in a file of their own are mapped, so the rows of unused tokens take no memory.
    onnx.save(model, path, save_as_external_data=True, location=f"{path.name}.data")
    path.with_suffix(".onnx.data").touch()
    # Tracing can fix a length or a branch, which the probes of other lengths then reveal.
    difference = abs(Graph(folder, "float32").run(probes) - expected).max(axis=1)
    if not (difference <= _MAX_FLOAT32_ERROR * abs(expected).max(axis=1)).all():
        raise ValueError("its ONNX graph gives other vectors than the model does")
    try:
        if quantize:
            _quantize(path, folder / "int8.onnx")
            parts = map(source.split_output, (expected, Graph(folder, "int8").run(probes)))
            description["int8_error"] = max(map(_measure_error, *parts))
    except _MACHINE_ERRORS:
        raise
    except Exception as error:
        description["int8_failure"] = shorten_error(error)
        for leftover in [*folder.glob("int8.*"), *folder.glob("*-inferred.*")]:
            leftover.unlink()
    return description


def _quantize(source: Path, target: Path) -> None:
    from onnxruntime.quantization import quantize_dynamic

    # Without VNNI, a processor adds products in 16 bits, which full 8-bit weights can overflow.
    # Seven-bit weights are safe everywhere, so one graph serves every machine.
    quantize_dynamic(
        source,
        target,
        op_types_to_quantize=["MatMul"],
        per_channel=True,
        reduce_range=True,
        use_external_data_format=True,
    )
    target.with_suffix(".onnx.data").touch()


def _tokenize_probes(source: TraceableModel, names: list[str]) -> list[dict[str, list[int]]]:
    """Return sequences of many lengths, including one that fills the model's window."""
    texts = [*PROBE_TEXTS, " ".join(PROBE_TEXTS * 2)]
    columns = [texts]
    if source.reads_pairs:
        claims = [*texts, *texts[1:], texts[0], *(f"It is false that: {text}" for text in texts)]
        columns = [texts * 3, claims]
    # RoBERTa's count of positions includes two that it never uses.
    positions = getattr(source.model.config, "max_position_embeddings", _NO_LIMIT) - 2
    length = int(min(source.tokenizer.model_max_length, positions, _MAX_PROBE_TOKENS))
    encoded = source.tokenizer(*columns, truncation=True, max_length=length)
    return [{name: encoded[name][i] for name in names} for i in range(len(columns[0]))]


def _measure_error(exact: Matrix, near: Matrix) -> float:
    """Return the squared error as a share of the variance.

    A cosine would flatter a model whose vectors all share one large direction.
    """
    variance = ((exact - exact.mean(axis=0)) ** 2).sum()
    return float(np.nan_to_num(((near - exact) ** 2).sum() / max(variance, 1e-12), nan=1.0))


def _write_description(folder: Path, description: dict[str, Any]) -> None:
    (folder / DESCRIPTION_FILE).write_text(json.dumps(description, indent=2), encoding="utf-8")


@contextmanager
def _silence_libraries() -> Iterator[None]:
    """Hide the exporter's warnings about tracing, since its result is checked instead."""
    level, handlers = logging.root.manager.disable, logging.root.handlers[:]
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(level)
        logging.root.handlers[:] = handlers  # The quantizer configures the root logger.
