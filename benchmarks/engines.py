"""Ways to run the default backbone, and what each does to a trained head's answers."""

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
from quality import Bench, N

from decisiontool.context import begin_read, find_log
from decisiontool.learning import inference
from decisiontool.report.blocks import Column, PageBlock, Table, label
from decisiontool.runs import heads, run_lookup
from decisiontool.schema.questions import build_choice
from decisiontool.schema.records import Record, build_fields
from decisiontool_plugins.heads.embeddings import packed_bert
from decisiontool_plugins.heads.embeddings.embedder import (
    TOKENS_PER_BATCH,
    Chunks,
    Embedder,
    load_frozen_model,
)
from decisiontool_plugins.heads.encoder import EncoderHead

Engine = Callable[[Chunks], Any]


class _Pooled(torch.nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, ids: torch.Tensor, mask: torch.Tensor) -> Any:
        hidden = self.model(input_ids=ids, attention_mask=mask).last_hidden_state
        return (hidden * mask[:, :, None]).sum(dim=1)


def _onnx(embedder: Embedder, folder: Path) -> Iterator[tuple[str, Engine]]:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # It reports to its makers unless told not to.
    import onnxruntime
    from onnxruntime.quantization import quantize_dynamic

    model = _Pooled(embedder.backbone.load_model(attn_implementation="eager")).eval()
    mask, whole, small = torch.ones(2, 8).tril(5).long(), folder / "a.onnx", folder / "b.onnx"
    axes = {name: {0: "texts", 1: "tokens"} for name in ("ids", "mask")}
    logging.disable(logging.WARNING)
    with warnings.catch_warnings(action="ignore"):
        given = (mask * 100, mask)
        torch.onnx.export(model, given, whole, input_names=[*axes], dynamic_axes=axes, dynamo=False)
    quantize_dynamic(whole, small, per_channel=True, op_types_to_quantize=["MatMul"])
    for name, path in (("ONNX Runtime", whole), ("ONNX Runtime, int8", small)):
        session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])

        def run(chunks: Chunks, session: Any = session) -> Any:
            width = max(map(len, chunks))
            ids = np.array([chunk + [0] * (width - len(chunk)) for chunk in chunks])
            return session.run(None, {"ids": ids, "mask": (ids > 0).astype(np.int64)})[0]

        yield name, run


@torch.inference_mode()
def _embedded(engine: Engine, chunks: Chunks, budget: int) -> tuple[torch.Tensor, float]:
    began, batches = (
        time.perf_counter(),
        inference.batch_by_length(np.array([*map(len, chunks)]), budget),
    )
    sums = np.concatenate([np.asarray(engine([chunks[i] for i in batch])) for batch in batches])
    took = (time.perf_counter() - began) / len(chunks) * 1000
    return torch.nn.functional.normalize(torch.tensor(sums[np.argsort(np.hstack(batches))])), took


def engines(bench: Bench) -> Iterator[PageBlock]:
    """Always on unlogged rows, since it chooses the engine."""
    workspace = bench.workspace
    workspace.simulate("banking77", n=N, options="all", profile="encoder")
    trained, rows = workspace.train(learner="caps-brier").run, learners.rows_of(bench, "unlogged")
    with begin_read(workspace) as db:
        run = run_lookup.find_run(db, find_log(db, workspace), trained)
    assert run is not None
    head = heads.load_head(workspace, run)
    assert isinstance(head, EncoderHead)
    fields = tuple(
        build_fields("answer", "choice", None, build_choice(rows[0]["options"]).options())
    )
    prepared = head.prepare([Record(row["id"], row["state"], fields) for row in rows])
    gold = torch.tensor([rows[0]["options"].index(row["label"]) for row in rows])
    embedder, found = head.embedder, []
    chunks = [own[0] for own in embedder.tokenize([row["state"] for row in rows])]
    packed, model = packed_bert.load(embedder.backbone), load_frozen_model(embedder.backbone)
    assert packed is not None

    @torch.no_grad()
    def chances(states: torch.Tensor) -> Any:
        own = replace(prepared, states=states, state_of=np.arange(len(rows)))
        return head.eval()(own, own.state_of).logits.softmax(dim=1)

    with tempfile.TemporaryDirectory() as folder:
        every: dict[str, Engine] = {
            "transformers": lambda own: embedder.encode_chunks(model, own)[0],
            "Ours": lambda own: packed.pool(own, False),
            **dict(_onnx(embedder, Path(folder))),
        }
    for name, engine in every.items():
        (batched, bulk), (alone, one) = (
            _embedded(engine, chunks, n) for n in (TOKENS_PER_BATCH, 1)
        )
        p, q = chances(batched), chances(alone)
        accuracy, moved = (p.argmax(dim=1) == gold).double().mean(), (p - q).abs().max()
        changed = int((p.argmax(dim=1) != q.argmax(dim=1)).sum())
        found.append(
            [name, f"{bulk:.2f}", f"{one:.2f}", f"{accuracy:.4f}", f"{moved:.0e}", f"{changed}"]
        )
    titles = ("ms a text, batched", "alone", "accuracy", "batch moves a probability by", "answers")
    yield Table(f"{len(rows):,} unlogged rows", [label("engine"), *map(Column, titles)], found)
