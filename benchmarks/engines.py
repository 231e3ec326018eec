"""Compares ways to run the default backbone, by speed and by effect on a head's answers."""

import logging
import os
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import learners
import numpy as np
import torch
from decisiontool_plugins.heads.embeddings import packed_bert
from quality import Bench, N

from decisiontool.context import find_log
from decisiontool.learning import inference
from decisiontool.learning.encoders.embedder import Embedder
from decisiontool.learning.encoders.torch_embedding import TOKENS_PER_BATCH, load_frozen_model
from decisiontool.report.blocks import Column, PageBlock, Table, label
from decisiontool.runs import heads, run_lookup
from decisiontool_plugins.heads.encoder import EncoderHead
from decisiontool_runtime.engine.chunking import Chunks
from decisiontool_runtime.schema.questions import build_choice
from decisiontool_runtime.schema.records import Record, build_fields

Engine = Callable[[Chunks], Any]


class _SumPooling(torch.nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, ids: torch.Tensor, mask: torch.Tensor) -> Any:
        hidden = self.model(input_ids=ids, attention_mask=mask).last_hidden_state
        return (hidden * mask[:, :, None]).sum(dim=1)


def _build_onnx_engines(embedder: Embedder, folder: Path) -> Iterator[tuple[str, Engine]]:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # Its telemetry is on by default.
    import onnxruntime
    from onnxruntime.quantization import quantize_dynamic

    model = _SumPooling(embedder.backbone.load_model(attn_implementation="eager")).eval()
    mask, float_path, int8_path = (
        torch.ones(2, 8).tril(5).long(),
        folder / "a.onnx",
        folder / "b.onnx",
    )
    axes = {name: {0: "texts", 1: "tokens"} for name in ("ids", "mask")}
    logging.disable(logging.WARNING)
    with warnings.catch_warnings(action="ignore"):
        example = (mask * 100, mask)
        torch.onnx.export(
            model, example, float_path, input_names=[*axes], dynamic_axes=axes, dynamo=False
        )
    quantize_dynamic(float_path, int8_path, per_channel=True, op_types_to_quantize=["MatMul"])
    for name, path in (("ONNX Runtime", float_path), ("ONNX Runtime, int8", int8_path)):
        session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])

        def run(chunks: Chunks, session: Any = session) -> Any:
            width = max(map(len, chunks))
            ids = np.array([chunk + [0] * (width - len(chunk)) for chunk in chunks])
            return session.run(None, {"ids": ids, "mask": (ids > 0).astype(np.int64)})[0]

        yield name, run


@torch.inference_mode()
def _embed_and_time(engine: Engine, chunks: Chunks, budget: int) -> tuple[torch.Tensor, float]:
    began = time.perf_counter()
    batches = inference.batch_by_length(np.array([*map(len, chunks)]), budget)
    sums = np.concatenate([np.asarray(engine([chunks[i] for i in batch])) for batch in batches])
    milliseconds = (time.perf_counter() - began) / len(chunks) * 1000
    return torch.nn.functional.normalize(
        torch.tensor(sums[np.argsort(np.hstack(batches))])
    ), milliseconds


def engines(bench: Bench) -> Iterator[PageBlock]:
    """Compare the engines on unlogged rows, never test rows, since the result chooses one."""
    workspace = bench.workspace
    workspace.simulate("banking77", n=N, options="all", profile="encoder")
    trained, rows = (
        workspace.train(learner="caps-brier").run,
        learners.export_rows(bench, "unlogged"),
    )
    with workspace.begin_read() as db:
        run = run_lookup.find_run(db, find_log(db, workspace), trained)
    assert run is not None
    head = heads.load_head(workspace, run)
    assert isinstance(head, EncoderHead)
    fields = tuple(
        build_fields("answer", "choice", None, build_choice(rows[0]["options"]).options())
    )
    prepared = head.prepare([Record(row["id"], row["state"], fields) for row in rows])
    gold = torch.tensor([rows[0]["options"].index(row["label"]) for row in rows])
    embedder, table = head.embedder, []
    chunks = [parts[0] for parts in embedder.tokenize([row["state"] for row in rows])]
    packed, model = packed_bert.load(embedder.backbone), load_frozen_model(embedder.backbone)
    assert packed is not None

    @torch.no_grad()
    def predict(states: torch.Tensor) -> Any:
        batch = replace(prepared, states=states, state_of=np.arange(len(rows)))
        return head.eval()(batch, batch.state_of).logits.softmax(dim=1)

    with tempfile.TemporaryDirectory() as folder:
        by_name: dict[str, Engine] = {
            "transformers": lambda batch: embedder.encode_chunks(model, batch)[0],
            "Ours": lambda batch: packed.pool(batch, False),
            **dict(_build_onnx_engines(embedder, Path(folder))),
        }
    for name, engine in by_name.items():
        (batched, batched_ms), (alone, alone_ms) = (
            _embed_and_time(engine, chunks, n) for n in (TOKENS_PER_BATCH, 1)
        )
        p, q = predict(batched), predict(alone)
        accuracy, moved = (p.argmax(dim=1) == gold).double().mean(), (p - q).abs().max()
        changed = int((p.argmax(dim=1) != q.argmax(dim=1)).sum())
        table.append(
            [
                name,
                f"{batched_ms:.2f}",
                f"{alone_ms:.2f}",
                f"{accuracy:.4f}",
                f"{moved:.0e}",
                f"{changed}",
            ]
        )
    titles = ("ms a text, batched", "alone", "accuracy", "batch moves a probability by", "answers")
    yield Table(f"{len(rows):,} unlogged rows", [label("engine"), *map(Column, titles)], table)
