"""A training or some records, with every file that they need: packed here, opened on a worker."""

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
from decisiontool.learning.head import AnyHead, Resources
from decisiontool.learning.rows import Rows
from decisiontool.learning.trainer import executor
from decisiontool.learning.trainer.executor import FitTask
from decisiontool.learning.wrappers import storage
from decisiontool.schema.media import map_media_files
from decisiontool.schema.records import Record


@dataclass(frozen=True)
class RayTaskResult:
    result: Any
    """A DecisionToolError comes as a value, so that the cluster doesn't wrap it in its own."""
    files: Mapping[str, bytes]
    cautions: list[Caution]


@dataclass(frozen=True)
class RayTask:
    work: FitTask | Sequence[Record]
    head: Mapping[str, bytes]
    """The one that answers, or that training starts from."""
    media: Mapping[str, bytes]

    def run(self, shared_cache: Path | None) -> RayTaskResult:
        cautions: list[Caution] = []

        def listen(event: Event) -> None:
            if isinstance(event, Caution):
                cautions.append(event)

        with TemporaryDirectory(prefix="decisiontool-") as name:
            features, run = shared_cache or _own_cache(), Path(name, "run")
            head = executor.unpack_folder(self.head, Path(name, "head"))
            files = executor.unpack_folder(self.media, Path(name, "media"))
            run.mkdir()
            result: Any
            try:
                if isinstance(self.work, FitTask):
                    training = self.work.with_paths(features, head if self.head else None, files)
                    result = training.run(run, listen)
                else:
                    loaded = storage.load_head(head, Resources(features, listen, files))
                    result = inference.run_inference(loaded, self.work)
            except DecisionToolError as error:
                return RayTaskResult(error, {}, cautions)
            return RayTaskResult(result, executor.pack_folder(run, "step-*/**/*"), cautions)


def pack_training_task(training: FitTask) -> RayTask:
    files, parent = _MediaPacker(training.settings.media), training.settings.parent
    parts = {name: own for name, own in vars(training.rows).items() if isinstance(own, Rows)}
    moved: dict[str, Any] = {k: replace(v, records=files.of(v.records)) for k, v in parts.items()}
    training = replace(
        training.with_paths(Path(), None, None), rows=replace(training.rows, **moved)
    )
    return RayTask(training, executor.pack_folder(parent) if parent else {}, files.contents)


def pack_inference_task(head: AnyHead, records: Sequence[Record]) -> RayTask:
    files = _MediaPacker(head.resources.media)
    with TemporaryDirectory(prefix="decisiontool-") as name:
        storage.save_head(head, Path(name, "head"))
        return RayTask(files.of(records), executor.pack_folder(Path(name, "head")), files.contents)


class _MediaPacker:
    def __init__(self, kept: Path | None) -> None:
        self._kept, self.contents = kept, dict[str, bytes]()

    def of(self, records: Sequence[Record]) -> list[Record]:
        """Their files named as a workspace names its copies."""
        return [replace(each, state=map_media_files(each.state, self._name)) for each in records]

    def _name(self, file: Any) -> str:
        path = media_files.resolve_media_path(file, Path(), self._kept)
        if (name := media_files.make_copy_name(path)) not in self.contents:
            self.contents[name] = path.read_bytes()
        return f"media:{name}"


def _own_cache() -> Path:
    return Path(os.environ.get("DECISIONTOOL_CACHE") or _scratch().name).expanduser()


@cache
def _scratch() -> TemporaryDirectory[str]:
    """It lasts as long as the worker, whose next cell then embeds nothing twice."""
    return TemporaryDirectory(prefix="decisiontool-")
