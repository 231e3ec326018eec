"""Packs a training or inference task with all of its files, and runs it on a Ray worker."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from decisiontool.data import media_files
from decisiontool.errors import DecisionToolError
from decisiontool.events import Caution, Event
from decisiontool.learning import inference
from decisiontool.learning.head import AnyHead
from decisiontool.learning.resources import Resources
from decisiontool.learning.rows import Rows, Split
from decisiontool.learning.trainer import executor
from decisiontool.learning.trainer.auto import StackTask
from decisiontool.learning.trainer.executor import FitTask
from decisiontool.learning.wrappers import storage
from decisiontool_runtime.schema.media import map_media_files
from decisiontool_runtime.schema.records import Record


@dataclass(frozen=True)
class RayTaskResult:
    result: Any
    """The result, or a DecisionToolError. Ray would wrap that error if it were raised."""
    files: Mapping[str, bytes]
    cautions: list[Caution]


@dataclass(frozen=True)
class RayTask:
    work: FitTask | StackTask | Sequence[Record]
    """A head to train, or records to answer."""
    head: Mapping[str, bytes]
    """The files of the head that answers, or that training starts from."""
    media: Mapping[str, bytes]

    def run(self, shared_cache: Path | None) -> RayTaskResult:
        cautions: list[Caution] = []

        def listen(event: Event) -> None:
            if isinstance(event, Caution):
                cautions.append(event)

        with TemporaryDirectory(prefix="decisiontool-") as name:
            cache_folder, run = shared_cache or _get_worker_cache(), Path(name, "run")
            head = executor.unpack_folder(self.head, Path(name, "head"))
            media = executor.unpack_folder(self.media, Path(name, "media"))
            run.mkdir()
            result: Any
            try:
                if isinstance(self.work, FitTask | StackTask):
                    parent = head if self.head else None
                    settings = self.work.settings.with_paths(cache_folder, parent, media)
                    result = replace(self.work, settings=settings).run(run, listen)
                else:
                    loaded = storage.load_head(head, Resources(cache_folder, listen, media))
                    result = inference.run_inference(loaded, self.work)
            except DecisionToolError as error:
                return RayTaskResult(error, {}, cautions)
            return RayTaskResult(result, executor.pack_folder(run, "step-*/**/*"), cautions)


def pack_training_task(training: FitTask | StackTask) -> RayTask:
    media, parent = _MediaPacker(training.settings.media), training.settings.parent
    work = replace(training, settings=training.settings.with_paths(Path(), None, None))

    def pack(rows: Rows) -> Rows:
        return replace(rows, records=media.pack(rows.records))

    if isinstance(work, StackTask):
        work = replace(work, records=media.pack(work.records))
    else:
        split = work.rows
        calibration = None if split.calibration is None else pack(split.calibration)
        split = Split(pack(split.train), pack(split.held_out), split.labelled, calibration)
        work = replace(work, rows=split)
    return RayTask(work, executor.pack_folder(parent) if parent else {}, media.contents)


def pack_inference_task(head: AnyHead, records: Sequence[Record]) -> RayTask:
    media = _MediaPacker(head.resources.media)
    with TemporaryDirectory(prefix="decisiontool-") as name:
        storage.save_head(head, Path(name, "head"))
        return RayTask(
            media.pack(records), executor.pack_folder(Path(name, "head")), media.contents
        )


class _MediaPacker:
    def __init__(self, folder: Path | None) -> None:
        self._folder, self.contents = folder, dict[str, bytes]()

    def pack(self, records: Sequence[Record]) -> list[Record]:
        """Collect the records' media files, and return records that refer to the packed copies."""
        return [replace(r, state=map_media_files(r.state, self._add_file)) for r in records]

    def _add_file(self, file: Any) -> str:
        path = media_files.resolve_media_path(file, Path(), self._folder)
        if (name := media_files.make_copy_name(path)) not in self.contents:
            self.contents[name] = path.read_bytes()
        return f"media:{name}"


def _get_worker_cache() -> Path:
    return Path(os.environ.get("DECISIONTOOL_CACHE") or _make_scratch_folder().name).expanduser()


@cache
def _make_scratch_folder() -> TemporaryDirectory[str]:
    """Return a folder that lasts as long as the worker, so that later tasks reuse embeddings."""
    return TemporaryDirectory(prefix="decisiontool-")
