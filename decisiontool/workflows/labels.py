"""A labelled data set as a head is trained on it, and how to find the same rows again."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from decisiontool import registry
from decisiontool.data import channels, files, posing, sources
from decisiontool.data.examples import Example
from decisiontool.data.likeness import fingerprint
from decisiontool.data.places import CALIBRATION, VALIDATION
from decisiontool.errors import InputError
from decisiontool.schema.records import Content
from decisiontool.schema.structured import inline_fields
from decisiontool.workflows import log_fields
from decisiontool.workflows.context import Context, reading, unpacked_folder
from decisiontool_store import logs
from decisiontool_store.content import content_id
from decisiontool_store.runs import Run

KIND = "labels"
"""The kind of a run that was trained on labels."""

TAUGHT = ("train", VALIDATION)
"""The splits that go into making a head."""


@dataclass(frozen=True)
class DatasetSpec:
    """Labelled rows as the user named them. `Labels` is the form that a run stores."""

    source: str | Path | None = None
    """A known data set, a file or a folder. None leaves the choice of rows to the command."""
    split: str | None = None
    options: int | str | None = None
    """How many options each row is offered, `all`, or their names separated by commas."""
    columns: Mapping[str, str] | None = None
    encoding: str | None = None
    sample: int | None = None
    """How many records to keep."""

    @property
    def lacks_source(self) -> bool:
        """Whether `options`, `columns` or `encoding` describes a source that isn't named."""
        described = self.options is not None or bool(self.columns or self.encoding)
        return described and self.source is None


NO_DATASET = DatasetSpec()


@dataclass(frozen=True)
class Labels:
    data: str
    columns: dict[str, str] = field(default_factory=dict)
    encoding: str | None = None
    options: int | str | None = None
    held_out: float = 0.1
    """The share that becomes the validation split, where the data set has none."""
    excluded: list[str] = field(default_factory=list)
    """States to leave out of training and validation, each as its `digest`."""

    @property
    def is_at_hand(self) -> bool:
        path = Path(files.without_sheet(self.data)[0])
        return self.data != files.STREAM and (path.exists() or not path.is_absolute())

    @classmethod
    def of(cls, run: Run | None) -> "Labels | None":
        """What a run, or the run that it corrects, was trained on."""
        given = run.diagnostics.get(KIND) if run else None
        return None if given is None else cls(**given)


@dataclass(frozen=True)
class Posed:
    name: str
    splits: dict[str, list[Example]]
    """`train` is shuffled, with no repeats and no text that another split has."""
    repeats: int
    overlaps: int
    data: sources.Dataset


def reference(data: str | Path) -> str:
    """How to name this data set later, from any folder."""
    name = str(data)
    local = name not in (*registry.names("source"), files.STREAM)
    path = Path(name).expanduser()
    return str(path.absolute()) if local and Path(files.without_sheet(path)[0]).exists() else name


def channel_reference(given: str) -> str:
    channel, data = channels.parts_of(given)
    return f"{channel}={reference(data)}" if channel else given


def digest(state: Content) -> str:
    """Equal for duplicates. A run keeps these, and not the texts."""
    return content_id(fingerprint(state))


def dataset(
    context: Context,
    name: str | Path,
    columns: Mapping[str, str] | None = None,
    encoding: str | None = None,
    fields: Mapping[str, str] | None = None,
) -> sources.Dataset:
    """`fields` gives the columns that are structured inputs, and defaults to the log's."""
    if fields is None:
        with reading(context) as db:
            fields = log_fields.of(logs.named(db, context.log) if context.log else logs.current(db))

    def load() -> sources.Dataset:
        given = (context.on_event, columns, encoding, unpacked_folder(context), fields)
        data = sources.load(str(name), *given)
        if fields and str(name) not in registry.names("source"):
            log_fields.warn_if_absent(context, data.name, fields, data.field_names)
        return data

    key = ("dataset", str(name), *(columns or {}).items(), encoding, tuple(fields.items()))
    return context.once(key, load)


def posed(context: Context, labels: Labels) -> Posed:
    return context.once(("posed", repr(labels)), lambda: _pose(context, labels))


def again(context: Context, labels: Labels) -> Posed:
    """The rows that a stored run was trained on."""
    if not labels.is_at_hand:
        raise InputError(
            f"That head's labels came from {files.origin_of(labels.data)}, which is gone. Name "
            "others, with `eval --data` or `correct --labels`."
        )
    return posed(context, labels)


def _pose(context: Context, labels: Labels) -> Posed:
    data = dataset(context, labels.data, labels.columns, labels.encoding)
    count = posing.option_count(labels.options, data)
    parts = posing.usable(data, context.on_event, VALIDATION, labels.held_out)
    if not parts.held_out.get(VALIDATION):
        raise InputError(
            f"{data.name} has too few rows to hold any out for choosing a checkpoint. Add more."
        )
    shuffled = posing.shuffled(parts.train, np.random.default_rng(posing.split_seed("order")))
    names, excluded = data.labels, set(labels.excluded)
    splits = {
        split: posing.offer(examples, names, count, posing.split_seed(split))
        for split, examples in ({"train": shuffled} | parts.held_out).items()
    }
    for split in splits.keys() & {*TAUGHT, CALIBRATION} if excluded else ():
        splits[split] = [
            e for e in splits[split] if digest(inline_fields(e.state, e.structured)) not in excluded
        ]
        if not splits[split]:
            raise InputError(f"Every {split} text of {data.name} is held out elsewhere.")
    return Posed(data.name, splits, parts.repeats, parts.overlaps, data)
