"""A mixture's file: which sources go into one prepared data set, and how.

Dealing a mixture's records into four partitions, so that no group is in two.
"""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from pydantic import Field, model_validator

from decisiontool import registry
from decisiontool.data import sources
from decisiontool.data.datasets import decontamination, sampling
from decisiontool.data.datasets.locations import CALIBRATION, SINGLE_SPLIT, VALIDATION
from decisiontool.data.datasets.manifests import NOT_SAMPLED
from decisiontool.data.datasets.near_duplicates import find_components, fingerprint_parts
from decisiontool.data.examples import Example
from decisiontool.data.recipe import GroupCaps, PartitionName
from decisiontool.data.sources import Dataset
from decisiontool.errors import InputError
from decisiontool.events import OnEvent
from decisiontool.profiles import Settings, read_toml, validate
from decisiontool.schema.media import extract_text


class MixtureSource(Settings):
    """A `[[source]]` table."""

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

    def build_loader(self, base: Path, on_event: OnEvent, unpacked: Path) -> sources.DatasetLoader:
        """Paths are relative to `base`."""
        path = base / Path(self.data).expanduser()
        is_path = self.data not in registry.list_names("source") and path.exists()
        name, source, known = sources.find(str(path) if is_path else self.data)
        own: dict[str, Any] = self.model_dump(include={"revision", "licence"}, exclude_none=True)
        own["sha256"] = source.recipe.sha256 | self.sha256
        if self.folder is not None:
            own["folder"] = str(base / Path(self.folder).expanduser())
        source = replace(source, recipe=source.recipe.model_copy(update=own))
        return sources.DatasetLoader(name, source, known, on_event, unpacked=unpacked)


class Mixture(Settings):
    """docs/research/data-recipes.md explains each key."""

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
    def _leaves_some(self) -> Self:
        if self.development + self.calibration + self.test >= 1:
            raise ValueError("has shares that leave nothing to train on")
        return self

    @classmethod
    def read(cls, path: Path) -> Self:
        if not path.is_file():
            raise InputError(
                f"There is no file {path}. docs/research/data-recipes.md shows a mixture."
            )
        return validate(cls, read_toml(path), str(path))


PARTITIONS: tuple[PartitionName, ...] = ("train", "calibration", "development", "test")
"""A later one wins a group that two claim."""

UNKNOWN_SPLIT = "in the split"
"""One called `holdout` or `eval` is somebody's test set, so it is never dealt into training."""

_OFFICIAL: dict[str, PartitionName] = {
    **{"train": "train", CALIBRATION: "calibration"},
    **{VALIDATION: "development", "test": "test"},
}


@dataclass
class MixtureRecord:
    """One record of a source."""

    source: str
    split: str
    fields: list[Example]
    official: PartitionName | None
    needs: frozenset[PartitionName]
    """The held-out partitions that its source has no rows of its own for."""
    partition: PartitionName = "train"
    group: str = ""
    excluded: str | None = None
    unseen_options: bool = False

    @cached_property
    def keys(self) -> list[str]:
        return sampling.list_leakage_keys(self.fields)


def _uniform(*parts: object) -> float:
    """From a hash, so that a group stays where it is when others are added."""
    return int.from_bytes(hashlib.sha256(repr(parts).encode()).digest()[:8]) / 2**64


def build_mixture_records(
    name: str, data: Dataset, own: MixtureSource, seed: int
) -> list[MixtureRecord]:
    splits = {
        s: sampling.assign_options(rows, data.labels, None, [0]) for s, rows in data.splits.items()
    }
    official = {split: None if own.resplit else _OFFICIAL.get(split) for split in splits}
    if own.hold_out:
        best = max(splits, key=lambda split: PARTITIONS.index(official[split] or "train"))
        official = {best: "test"}
    needs = frozenset(PARTITIONS[1:]) - set(official.values())
    members = [
        MixtureRecord(name, split, fields, partition, needs)
        for split, partition in official.items()
        for fields in sampling.group_by_record(splits[split])
    ]
    for member in members:
        if not (member.official or own.resplit or member.split == SINGLE_SPLIT):
            member.excluded = f"{UNKNOWN_SPLIT} {member.split}"
    if own.hold_out_options:
        _hold_out_options(members, own.hold_out_options, seed)
    return members


def _hold_out_options(members: Sequence[MixtureRecord], share: float, seed: int) -> None:
    """A record whose answer is held out is offered only such options, and the rest never."""
    name, menus = members[0].source, {(e.kind, e.options) for m in members for e in m.fields}
    ((kind, options), *others), count = menus, 0
    if not others and kind == "choice" and options:
        count = round(share * len(options))
    if not options or not 2 <= count <= len(options) - 2:
        raise InputError(
            f"{name}: hold_out_options needs one choice with the same options in every row, and "
            "must leave at least two on each side."
        )
    held = set(sorted(options, key=lambda option: _uniform(seed, "option", option))[:count])
    texts = members[0].fields[0].descriptions or (None,) * len(options)
    sides = [
        tuple(
            zip(*(x for x in zip(options, texts, strict=True) if (x[0] in held) == s), strict=True)
        )
        for s in (False, True)
    ]
    for member in members:
        member.unseen_options = member.fields[0].label in held
        names, described = sides[member.unseen_options]
        member.fields = [
            replace(member.fields[0], options=names, descriptions=described, soft=None)
        ]


def assign_partitions(
    members: Sequence[MixtureRecord], mixture: Mixture, frozen: Collection[str]
) -> None:
    """Give each its group and its partition, or the reason why it is left out."""
    groups: defaultdict[int, list[MixtureRecord]] = defaultdict(list)
    members = [member for member in members if not member.excluded]
    # Only a part that is some record's whole state joins, so shared boilerplate joins nothing.
    wholes = {member.keys[0] for member in members}
    keys = ([*m.keys, *wholes.intersection(fingerprint_parts(m.fields[0].state))] for m in members)
    for member, first in zip(members, find_components(keys), strict=True):
        groups[first].append(member)
    for group in groups.values():
        name = hashlib.sha256(min(key for m in group for key in m.keys).encode()).hexdigest()[:16]
        claimed = max((m.official or "train" for m in group), key=PARTITIONS.index)
        partition = _carved(group, name, mixture) if claimed == "train" else claimed
        matches = bool(frozen) and any(
            own in frozen
            for m in group
            for own in decontamination.hash_state_texts(m.fields[0].state)
        )
        seen = set()
        for member in group:
            member.group, member.partition = name, partition
            identity = (
                member.source,
                member.keys[0],
                sampling.fingerprint_questions(member.fields),
            )
            if member.official not in (None, claimed):
                member.partition = member.official or partition
                member.excluded = "its group is in another partition"
            elif matches:
                member.excluded = "its group matches a frozen benchmark"
            elif member.unseen_options and partition != "test":
                member.excluded = "its option is held out"
            elif partition == "train" and identity in seen:
                member.excluded = "repeat"
            seen.add(identity)


def _carved(group: Sequence[MixtureRecord], name: str, mixture: Mixture) -> PartitionName:
    """Each partition has its own stretch of the draw, whether or not this group may go there."""
    draw, needs = _uniform(mixture.seed, "partition", name), {p for m in group for p in m.needs}
    for partition in PARTITIONS[1:]:
        if (draw := draw - getattr(mixture, partition)) < 0:
            return partition if partition in needs else "train"
    return "train"


def exclude_overlong(
    members: Iterable[MixtureRecord], mixture: Mixture, count: Callable[[list[str]], list[int]]
) -> None:
    """Only a text with more bytes than its budget could have more tokens, so few are counted."""
    budgets = dict.fromkeys(PARTITIONS, mixture.training_tokens) | {"test": mixture.serving_tokens}
    texts = ((m, extract_text(m.fields[0].state)) for m in members if not m.excluded)
    long = [(m, text) for m, text in texts if len(text.encode()) > budgets[m.partition]]
    for (member, _), tokens in zip(long, count([t for _, t in long]) if long else (), strict=True):
        if tokens > budgets[member.partition]:
            member.excluded = f"over {budgets[member.partition]:,} tokens"


def cap_groups(members: Iterable[MixtureRecord], caps: GroupCaps, seed: int) -> None:
    """Keep whole groups of one source, at most so many for each partition and language."""
    strata: defaultdict[tuple[PartitionName, str, bool], list[MixtureRecord]] = defaultdict(list)
    for member in (member for member in members if not member.excluded):
        strata[member.partition, member.fields[0].language, member.unseen_options].append(member)
    for (partition, *_), own in strata.items():
        ranked = sorted({m.group for m in own}, key=lambda name: _uniform(seed, "sample", name))
        dropped = set(ranked[caps.get(partition, len(ranked)) :])
        for member in own:
            member.excluded = NOT_SAMPLED if member.group in dropped else None


def tally_exclusions(
    data: Dataset, members: Iterable[MixtureRecord]
) -> Mapping[str, Mapping[str, int]]:
    """By partition and reason, with those that the source's own recipe left out."""
    found: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for split, reasons in data.excluded.items():
        found[_OFFICIAL.get(split, "train")].update(reasons)
    for member in members:
        found[member.partition].update(filter(None, [member.excluded]))
    return {p: dict(sorted(found[p].items())) for p in PARTITIONS if found[p]}


def iter_partition(members: Iterable[MixtureRecord], partition: str) -> Iterator[MixtureRecord]:
    return (m for m in members if not m.excluded and m.partition == partition)
