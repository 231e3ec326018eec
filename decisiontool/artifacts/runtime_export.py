"""Exports a head with its models and policy, for `decisiontool_runtime` to answer from."""

import json
import shutil
from itertools import count
from pathlib import Path
from typing import Any

from decisiontool.artifacts import model_card
from decisiontool.artifacts.head_export import CARD_FILE, HeadTransferResult, find_exported_run
from decisiontool.context import Context
from decisiontool.data import files
from decisiontool.errors import InputError, ModelError
from decisiontool.learning import head_files, scorers
from decisiontool.learning.encoders import graph_cache
from decisiontool.learning.encoders.embedder import Embedder, create_head_embedders
from decisiontool.learning.encoders.settings import EncoderSettings, PairSettings
from decisiontool.runs import folders, heads, policy_lookup, run_lookup
from decisiontool_runtime.engine.graph import DESCRIPTION_FILE, Graph
from decisiontool_runtime.export import manifest
from decisiontool_runtime.export.manifest import (
    EncoderEntry,
    GraphEntry,
    PairEntry,
    TextEncoderEntry,
)
from decisiontool_runtime.hashing import hash_file
from decisiontool_runtime.heads import loading
from decisiontool_runtime.heads.loading import SavedHead
from decisiontool_runtime.heads.pair import PairScorer
from decisiontool_runtime.heads.scorer import Scorer
from decisiontool_store import content
from decisiontool_store.logs import Log
from decisiontool_store.serving import policies
from decisiontool_store.serving.policies import Policy
from decisiontool_store.sql import Db
from decisiontool_store.tracking import copies
from decisiontool_store.tracking.runs import Run

_ADVICE = "Serve it with `decisiontool serve`, or leave out --runtime."


def export_runtime(
    context: Context, head: str, destination: str | Path, policy_name: str | int | None
) -> HeadTransferResult:
    """Write everything that answering needs to a new folder. No logged state is copied into it."""
    with context.open_log() as (db, log):
        run = find_exported_run(db, log, head)
        policy = _choose_policy(db, log, run, policy_name)
        options = content.read_options(db, log.log_id)
        card = model_card.build_card(db, log.log_id, run, runtime_policy=policy.version)
    source, target = folders.verify_weights(context, run), Path(destination).expanduser()
    with files.create_folder_atomically(target) as draft:
        exporter = _ModelExporter(context, draft)
        shutil.copytree(source, draft / manifest.HEAD_FOLDER, copy_function=shutil.copyfile)
        exporter.export_all()
        paths = sorted(filter(Path.is_file, draft.rglob("*")))
        described = manifest.ExportManifest(
            head=run.name,
            weights_sha256=run.weights_sha256,
            policy=policy.version,
            rules=json.loads(policy.rules),
            options=options,
            models=exporter.entries,
            files={x.relative_to(draft).as_posix(): hash_file(x) for x in paths},
        )
        (draft / manifest.EXPORT_MANIFEST).write_text(described.model_dump_json(indent=2), "utf-8")
        (draft / CARD_FILE).write_text(card, encoding="utf-8")
    with context.begin_write() as db:
        copies.add(db, str(target.absolute()), run.run_id)
    return HeadTransferResult(
        run.name, run.run_id, log.name, str(destination), run.weights_sha256, policy.version
    )


def _choose_policy(db: Db, log: Log, run: Run, name: str | int | None) -> Policy:
    """Return the named policy, or else the one that the head acts under or was last fitted with."""
    policy = policy_lookup.find_policy(db, log, name, run)
    live = run_lookup.find_run(db, log, run_lookup.LIVE)
    if name is None and run.run_id not in (policy.run_id, live and live.run_id):
        versions = policies.read_by_version(db, log.log_id).values()
        policy = [policy, *(other for other in versions if other.run_id == run.run_id)][-1]
    advice = f"Run `decisiontool policy fit {run.name}`, or add --policy 1, which has no rules."
    policy_lookup.require_compatible(db, policy, run, advice)
    return policy


class _ModelExporter:
    """Copies or converts the model of each part of the head in an export's draft folder."""

    def __init__(self, context: Context, folder: Path) -> None:
        self._context, self._folder = context, folder
        self._resources = heads.make_resources(context)
        self._copied: dict[tuple[Path, str], GraphEntry] = {}
        self._names = (f"models/{number}" for number in count())
        self.entries: dict[str, EncoderEntry | PairEntry] = {}

    def export_all(self) -> None:
        root = self._folder / manifest.HEAD_FOLDER
        loading.load_scorer(root, self._export_leaf)
        for saved in loading.list_unused_heads(root):
            self._export_untrained(saved)

    def _export_untrained(self, saved: SavedHead) -> None:
        """Export the head of a question type that training never saw, if that is possible."""
        try:
            self._export_leaf(saved)
        except (InputError, ModelError) as error:
            warning = f"The export can't answer {saved.folder.name} questions. {error.summary}"
            self._context.caution(warning, "unanswerable_question_type")

    def _export_leaf(self, saved: SavedHead) -> Scorer:
        values = head_files.add_legacy_defaults(saved.type, saved.settings)
        settings = head_files.validate_head_settings(saved.type, values, str(saved.folder))
        if not isinstance(settings, EncoderSettings | PairSettings):
            raise InputError(f"The runtime can't run the {saved.type} head. {_ADVICE}")
        scorer = scorers.load_leaf(saved, self._resources)
        if scorer.channels:
            raise InputError(f"The runtime can't run a head with auxiliary channels. {_ADVICE}")
        key = saved.folder.relative_to(self._folder / manifest.HEAD_FOLDER).as_posix()
        if isinstance(settings, PairSettings):
            graph = self._copy(scorer.encoder.graph) if isinstance(scorer, PairScorer) else None
            self.entries[key] = PairEntry(
                graph=graph or self._convert_trained(scorer),
                max_tokens=settings.max_tokens,
                overlong=settings.overlong,
                frozen=settings.frozen,
            )
            return scorer
        encoders = list(
            map(self._export_embedder, create_head_embedders(settings, self._resources)[1])
        )
        tuned = None
        if settings.lora:
            tuned = TextEncoderEntry(
                graph=self._convert_trained(scorer), chunking=encoders[0].chunking
            )
        self.entries[key] = EncoderEntry(
            encoders=encoders,
            tuned=tuned,
            overlong=settings.overlong,
            label_cosine=settings.label_cosine,
            scale=settings.scale,
        )
        return scorer

    def _export_embedder(self, embedder: Embedder) -> TextEncoderEntry:
        """A model that runs on torch is exported in float32, which gives the same vectors."""
        graph = embedder.graph
        if graph is None:
            folder = graph_cache.ensure_converted(embedder.graph_source, self._resources)
            graph = Graph(_require_converted(folder, embedder.backbone.name), "float32")
        return TextEncoderEntry(graph=self._copy(graph), chunking=embedder.chunking)

    def _copy(self, graph: Graph) -> GraphEntry:
        if (key := (graph.folder, graph.precision)) not in self._copied:
            self._copied[key] = entry = GraphEntry(
                folder=next(self._names), precision=graph.precision
            )
            (self._folder / entry.folder).mkdir(parents=True)
            for path in graph.files:
                shutil.copyfile(path, self._folder / entry.folder / path.name)
        return self._copied[key]

    def _convert_trained(self, scorer: Any) -> GraphEntry:
        """Convert a `TorchScorer`'s backbone, whose trained weights no shared cache may keep."""
        from decisiontool.learning.encoders import conversion

        name, entry = (
            scorer.head.settings.backbone,
            GraphEntry(folder=next(self._names), precision="float32"),
        )
        self._context.note(f"Converting the trained {name} to ONNX.")
        conversion.convert(scorer.head.make_traceable, self._folder / entry.folder, quantize=False)
        _require_converted(self._folder / entry.folder, name)
        return entry


def _require_converted(folder: Path, name: str) -> Path:
    if failure := json.loads((folder / DESCRIPTION_FILE).read_bytes()).get("failure"):
        raise InputError(f"{name} can't be converted to ONNX: {failure}. {_ADVICE}")
    return folder
