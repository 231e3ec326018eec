"""Compares the engines of the default encoder, by speed and by the vectors that they give."""

import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import learners
import numpy as np
from quality import Bench, N

from decisiontool import profiles
from decisiontool.learning.encoders.embedder import create_head_embedders
from decisiontool.learning.encoders.settings import EncoderSettings
from decisiontool.learning.resources import Resources
from decisiontool.report.blocks import Column, PageBlock, Table, label
from decisiontool_runtime.arrays import Matrix
from decisiontool_runtime.engine.chunking import Chunks
from decisiontool_runtime.engine.text_encoder import TextEngine

TEXTS = 2000
ENGINES = (("torch", "float32"), ("onnx", "float32"), ("onnx", "int8"))


def _encode_and_time(engine: TextEngine, texts: Sequence[Chunks], size: int) -> tuple[Matrix, str]:
    began = time.perf_counter()
    parts = [engine.encode(texts[start : start + size]) for start in range(0, len(texts), size)]
    return np.concatenate(parts), f"{(time.perf_counter() - began) / len(texts) * 1000:.2f}"


def engines(bench: Bench) -> Iterator[PageBlock]:
    """Embed unlogged rows, never test rows, since the result chooses the default engine."""
    bench.workspace.simulate("banking77", n=N, options="all")
    texts = [row["state"] for row in learners.export_rows(bench, "unlogged")][:TEXTS]
    backbone = profiles.load(profiles.DEFAULT, bench.workspace.path).head_settings["backbone"]
    rows, reference = [], None
    for engine, precision in ENGINES:
        table = {"backbone": backbone, "engine": engine, "precision": precision}
        with tempfile.TemporaryDirectory() as cache:
            resources = Resources(Path(cache))
            _, (embedder,) = create_head_embedders(EncoderSettings.model_validate(table), resources)
            encoder = embedder.build_encoder(resources)
            tokens = encoder.chunker.tokenize(texts)
            encoder.engine.encode(tokens[:8])  # This loads the model.
            batched, batched_ms = _encode_and_time(encoder.engine, tokens, 512)
            alone, alone_ms = _encode_and_time(encoder.engine, tokens, 1)
        reference = batched if reference is None else reference
        cosine, moved = (batched * reference).sum(axis=1).mean(), abs(batched - alone).max()
        rows.append(
            [f"{engine}, {precision}", batched_ms, alone_ms, f"{cosine:.4f}", f"{moved:.0e}"]
        )
    titles = ("ms a text, in bulk", "alone", "cosine with torch", "a batch moves a value by")
    yield Table(f"{len(texts):,} unlogged rows", [label("engine"), *map(Column, titles)], rows)
