"""Defines a mixture of data sets, and divides its records into four partitions by group."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Self

from pydantic import Field, model_validator

from decisiontool import registry
from decisiontool.data.datasets import decontamination, loader, sampling
from decisiontool.data.datasets.locations import CALIBRATION, SINGLE_SPLIT, VALIDATION
from decisiontool.data.datasets.manifests import NOT_SAMPLED
from decisiontool.data.datasets.near_duplicates import find_components, fingerprint_parts
from decisiontool.data.examples import Example
from decisiontool.data.recipe import GroupCaps, PartitionName
from decisiontool.data.sources import Dataset
from decisiontool.errors import InputError
from decisiontool.events import OnEvent
from decisiontool.profiles import Settings, read_toml, validate
from decisiontool_runtime.schema.media import extract_text


class MixtureSource(Settings):
    """A mixture's `[[source]]` table."""

    data: str
    name: str | None = Field(default=None, pattern=r"^[\w.+-]{1,100}$")
    folder: str | None = None
    revision: str | None = None
    sha256: dict[str, str] = Field(default_factory=dict)
    language: str | None = None
    licence: str | None = None
    columns: dict[str, str] = Field(default_factory=dict)
    resplit: bool = False
    hold_out: bool = False
    hold_out_options: float = Field(default=0.0, ge=0, lt=1)
    most_groups: GroupCaps = Field(default_factory=dict)

    def build_loader(self, base: Path, on_event: OnEvent, unpacked: Path) -> loader.DatasetLoader:
        """Return the loader for this source. Relative paths start at `base`."""
        path = base / Path(self.data).expanduser()
        is_path = self.data not in registry.list_names("source") and path.exists()
        name, source, known = loader.find(str(path) if is_path else self.data)
        overrides = self.model_dump(include={"revision", "licence"}, exclude_none=True)
        overrides["sha256"] = source.recipe.sha256 | self.sha256
        if self.folder is not None:
            overrides["folder"] = str(base / Path(self.folder).expanduser())
        source = replace(source, recipe=source.recipe.model_copy(update=overrides))
        return loader.DatasetLoader(name, source, known, on_event, unpacked=unpacked)


class Mixture(Settings):
    """The keys of a mixture file, which docs/research/data-recipes.md explains."""

    source: list[MixtureSource] = Field(min_length=1)
    seed: int = Field(default=0, ge=0)
    development: float = Field(default=0.1, gt=0, lt=1)
    calibration: float = Field(default=0.1, gt=0, lt=1)
    test: float = Field(default=0.2, gt=0, lt=1)
    exclude: list[str] = Field(default_factory=list)
    tokenizer: str = "sentence-transformers/all-MiniLM-L6-v2"
    training_tokens: int = Field(default=2048, ge=8)
    serving_tokens: int = Field(default=4096, ge=8)
    most_groups: GroupCaps = Field(default_factory=dict)

    @model_validator(mode="after")
    def _check_shares(self) -> Self:
        if self.development + self.calibration + self.test >= 1:
            raise ValueError("has shares that leave nothing to train on")
        return self

    @classmethod
    def read(cls, path: Path) -> Self:
        if not path.is_file():
            raise InputError(
                f"There is no file {path}. See docs/research/data-recipes.md for an example."
            )
        return validate(cls, read_toml(path), str(path))


PARTITIONS: tuple[PartitionName, ...] = ("train", "calibration", "development", "test")
"""The partitions by priority. A group with records in two of them goes to the later one."""

UNKNOWN_SPLIT = "in the split"
"""The reason for excluding a split such as `holdout` or `eval`, which may be a test set."""

_PARTITION_BY_SPLIT: dict[str, PartitionName] = {
    "train": "train",
    CALIBRATION: "calibration",
    VALIDATION: "development",
    "test": "test",
}


@dataclass
class MixtureRecord:
    """One record of a source, with the partition that it is assigned to."""

    source: str
    split: str
    fields: list[Example]
    official: PartitionName | None
    """The partition that the record's published split corresponds to, if any."""
    needs: frozenset[PartitionName]
    """The held-out partitions for which the source has no published split."""
    partition: PartitionName = "train"
    group: str = ""
    excluded: str | None = None
    unseen_options: bool = False

    @cached_property
    def keys(self) -> list[str]:
        return sampling.list_leakage_keys(self.fields)


def _hash_to_unit(*parts: object) -> float:
    """Hash the parts to a number in [0, 1), so that adding groups never moves an existing one."""
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:8]) / 2**64


def _sort_by_hash(names: Iterable[str], seed: int, purpose: str) -> list[str]:
    return sorted(names, key=lambda name: _hash_to_unit(seed, purpose, name))


def build_mixture_records(
    name: str, data: Dataset, source: MixtureSource, seed: int
) -> list[MixtureRecord]:
    splits = {
        s: sampling.assign_options(rows, data.labels, None, [0]) for s, rows in data.splits.items()
    }
    official = {s: None if source.resplit else _PARTITION_BY_SPLIT.get(s) for s in splits}
    if source.hold_out:
        last = max(splits, key=lambda split: PARTITIONS.index(official[split] or "train"))
        official = {last: "test"}
    needs = frozenset(PARTITIONS[1:]) - set(official.values())
    records = [
        MixtureRecord(name, split, fields, partition, needs)
        for split, partition in official.items()
        for fields in sampling.group_by_record(splits[split])
    ]
    for record in records:
        if not (record.official or source.resplit or record.split == SINGLE_SPLIT):
            record.excluded = f"{UNKNOWN_SPLIT} {record.split}"
    if source.hold_out_options:
        _hold_out_options(records, source.hold_out_options, seed)
    return records


def _hold_out_options(records: Sequence[MixtureRecord], share: float, seed: int) -> None:
    """Hold out a share of the options.

    A record whose answer is held out is offered only the held-out options, and every other record
    is offered only the rest.
    """
    name, questions = records[0].source, {(e.kind, e.options) for r in records for e in r.fields}
    ((kind, options), *others), count = questions, 0
    if not others and kind == "choice" and options:
        count = round(share * len(options))
    if not options or not 2 <= count <= len(options) - 2:
        raise InputError(
            f"{name}: hold_out_options needs one choice with the same options in every row, and "
            "must leave at least two on each side."
        )
    held_out = set(_sort_by_hash(options, seed, "option")[:count])
    descriptions = dict(zip(options, records[0].fields[0].descriptions or (), strict=False))
    sides = [tuple(o for o in options if (o in held_out) == unseen) for unseen in (False, True)]
    texts = [tuple(descriptions.get(option) for option in side) for side in sides]
    for record in records:
        first = record.fields[0]
        unseen = record.unseen_options = first.label in held_out
        names, described = sides[unseen], texts[unseen]
        record.fields = [replace(first, options=names, descriptions=described, soft=None)]


def assign_partitions(
    records: Sequence[MixtureRecord], mixture: Mixture, frozen: Collection[str]
) -> None:
    """Set each record's group and partition, or the reason why the record is excluded."""
    groups: defaultdict[int, list[MixtureRecord]] = defaultdict(list)
    records = [record for record in records if not record.excluded]
    # A part of a state links records only if it is some record's whole state. Otherwise shared
    # boilerplate would merge unrelated records.
    wholes = {record.keys[0] for record in records}
    keys = ([*r.keys, *wholes.intersection(fingerprint_parts(r.fields[0].state))] for r in records)
    for record, first in zip(records, find_components(keys), strict=True):
        groups[first].append(record)
    for group in groups.values():
        name = hashlib.sha256(min(key for r in group for key in r.keys).encode()).hexdigest()[:16]
        claimed = max((r.official or "train" for r in group), key=PARTITIONS.index)
        partition = _draw_partition(group, name, mixture) if claimed == "train" else claimed
        hashes = (h for r in group for h in decontamination.hash_state_texts(r.fields[0].state))
        matches = bool(frozen) and any(digest in frozen for digest in hashes)
        seen = set()
        for record in group:
            record.group, record.partition = name, partition
            questions = sampling.fingerprint_questions(record.fields)
            identity = (record.source, record.keys[0], questions)
            if record.official not in (None, claimed):
                record.partition = record.official or partition
                record.excluded = "its group is in another partition"
            elif matches:
                record.excluded = "its group matches a frozen benchmark"
            elif record.unseen_options and partition != "test":
                record.excluded = "its option is held out"
            elif partition == "train" and identity in seen:
                record.excluded = "repeat"
            seen.add(identity)


def _draw_partition(group: Sequence[MixtureRecord], name: str, mixture: Mixture) -> PartitionName:
    """Draw the partition of a group that no published held-out split claims.

    Each partition owns a fixed interval of the draw, even if this group can't go there.
    """
    draw = _hash_to_unit(mixture.seed, "partition", name)
    needs = {partition for record in group for partition in record.needs}
    for partition in PARTITIONS[1:]:
        if (draw := draw - getattr(mixture, partition)) < 0:
            return partition if partition in needs else "train"
    return "train"


def exclude_overlong(
    records: Iterable[MixtureRecord], mixture: Mixture, count: Callable[[list[str]], list[int]]
) -> None:
    """Exclude the records that have more tokens than their partition allows.

    A text never has more tokens than bytes, so only texts with too many bytes are tokenised.
    """
    budgets = dict.fromkeys(PARTITIONS, mixture.training_tokens) | {"test": mixture.serving_tokens}
    texts = ((r, extract_text(r.fields[0].state)) for r in records if not r.excluded)
    long = [(r, text) for r, text in texts if len(text.encode()) > budgets[r.partition]]
    for (record, _), tokens in zip(long, count([t for _, t in long]) if long else (), strict=True):
        if tokens > budgets[record.partition]:
            record.excluded = f"over {budgets[record.partition]:,} tokens"


def cap_groups(records: Iterable[MixtureRecord], caps: GroupCaps, seed: int) -> None:
    """Sample one source's groups down to the cap for each partition and language."""
    strata: defaultdict[tuple[PartitionName, str, bool], list[MixtureRecord]] = defaultdict(list)
    for record in (record for record in records if not record.excluded):
        strata[record.partition, record.fields[0].language, record.unseen_options].append(record)
    for (partition, *_), stratum in strata.items():
        ranked = _sort_by_hash({record.group for record in stratum}, seed, "sample")
        dropped = set(ranked[caps.get(partition, len(ranked)) :])
        for record in stratum:
            record.excluded = NOT_SAMPLED if record.group in dropped else None


def tally_exclusions(
    data: Dataset, records: Iterable[MixtureRecord]
) -> Mapping[str, Mapping[str, int]]:
    """Count the excluded records by partition and reason, including those the recipe excluded."""
    counts: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for split, reasons in data.excluded.items():
        counts[_PARTITION_BY_SPLIT.get(split, "train")].update(reasons)
    for record in records:
        counts[record.partition].update(filter(None, [record.excluded]))
    return {p: dict(sorted(counts[p].items())) for p in PARTITIONS if counts[p]}


def iter_partition(records: Iterable[MixtureRecord], partition: str) -> Iterator[MixtureRecord]:
    return (r for r in records if not r.excluded and r.partition == partition)
