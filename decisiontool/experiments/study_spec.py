"""Studies: TOML files that give a grid of trainings, and the tables to make of them."""

from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, replace
from itertools import product
from pathlib import Path
from typing import Annotated, Any, Literal, TypeAlias, TypeVar

from pydantic import BeforeValidator, Field

from decisiontool import profiles
from decisiontool.dotted_keys import flatten_keys
from decisiontool.errors import InputError, build_unknown_error
from decisiontool.profiles import Settings
from decisiontool.schema.records import Kind

START = "start"
"""As a learner: the head that the others start from, untouched."""

FIRST = "first"
"""In `against` and `of`: the first value that an axis takes."""

LABELS_PREFIX = "labels:"
"""Begins the name of a split of the study's `labels`."""

T = TypeVar("T")
OneOrMany: TypeAlias = Annotated[
    list[T], BeforeValidator(lambda v: v if isinstance(v, list) else [v]), Field(min_length=1)
]
StudyOverrides: TypeAlias = dict[str, Any]
HeadVariant: TypeAlias = Literal["selected", "last", "temperature"]


class GridSpec(Settings):
    """docs/research/studies.md explains the keys of these tables."""

    learner: OneOrMany[str]
    n: OneOrMany[Annotated[int, Field(ge=1)]] | None = None
    seed: OneOrMany[Annotated[int, Field(ge=0)]] = Field([0, 1, 2])
    flip: OneOrMany[Annotated[float, Field(ge=0, le=1)]] = Field([0.0])
    draw: OneOrMany[Annotated[int, Field(ge=0)]] = Field([0])
    profile: OneOrMany[str] = Field(["encoder"])
    variant: str = ""
    settings: StudyOverrides = Field(default_factory=dict)


class StudyColumnSpec(Settings):
    metric: str
    title: str | None = None
    on: OneOrMany[str] | None = None
    kind: Kind | None = None
    head: HeadVariant = "selected"
    of: StudyOverrides = Field(default_factory=dict)
    against: OneOrMany[StudyOverrides] | None = None


class StudyTableSpec(Settings):
    title: str = ""
    where: dict[str, OneOrMany[Any]] = Field(default_factory=dict)
    columns: list[
        Annotated[
            StudyColumnSpec, BeforeValidator(lambda v: {"metric": v} if isinstance(v, str) else v)
        ]
    ] = Field(default_factory=list)
    rewards_on: str | None = None


class StudySpec(Settings):
    description: str = ""
    data: str | None = None
    options: int | Literal["all"] | None = None
    epsilon: float = Field(default=0.1, ge=0, le=1)
    interactions: int | None = Field(default=None, ge=1)
    labels: str | None = None
    labels_n: int | None = Field(default=None, ge=1)
    sample: int | None = Field(default=None, ge=1)
    drop_duplicates: bool = False
    leak_margin: float | None = Field(default=None, ge=0, le=1)
    settings: StudyOverrides = Field(default_factory=dict)
    grid: OneOrMany[GridSpec]
    table: OneOrMany[StudyTableSpec] | None = None

    @property
    def default_split(self) -> str:
        return "test" if self.data else f"{LABELS_PREFIX}test"

    @property
    def tables(self) -> list[StudyTableSpec]:
        lead = StudyColumnSpec(metric="accuracy", against=[{"learner": FIRST}])
        usual = [*(StudyColumnSpec(metric=name) for name in ("accuracy", "ece", "aurc")), lead]
        return [
            each if each.columns or each.rewards_on else each.model_copy(update={"columns": usual})
            for each in self.table or [StudyTableSpec()]
        ]

    def cells(self) -> dict["SweepCell", StudyOverrides]:
        """Each cell, with the settings that it lays over its profile."""
        found: dict[SweepCell, StudyOverrides] = {}
        for grid in self.grid:
            changes = dict(flatten_keys(self.settings)) | dict(flatten_keys(grid.settings))
            sizes: list[int | None] = [*grid.n] if grid.n else [None]
            axes = (grid.profile, grid.draw, grid.flip, sizes, grid.learner, grid.seed)
            for profile, draw, flip, n, learner, seed in product(*axes):
                cell = SweepCell(
                    StudyArm(profile, draw, float(flip), n, learner, grid.variant), seed
                )
                if learner == START:
                    # A log has one logger, whatever the seed of those who learn from it.
                    cell = SweepCell(replace(cell.arm, n=None), None if self.data else seed)
                if found.setdefault(cell, changes) != changes:
                    raise InputError(
                        f"Two grids give the cell {cell} different settings. Give one a `variant`."
                    )
        return found


@dataclass(frozen=True)
class StudyArm:
    """The cells that differ only in their seed."""

    profile: str
    draw: int
    flip: float
    n: int | None
    learner: str
    variant: str

    def has_value(self, axis: str, value: object) -> bool:
        """A profile in a file also goes by the file's name."""
        own = getattr(self, axis)
        return bool(value == own or (axis == "profile" and Path(str(value)).stem == Path(own).stem))

    def matches(self, where: Mapping[str, list[Any]]) -> bool:
        """A start has no n, so it belongs with every n."""
        return all(
            any(self.has_value(axis, value) for value in values)
            or (axis, self.learner) == ("n", START)
            for axis, values in where.items()
        )


AXES = tuple(StudyArm.__annotations__)


@dataclass(frozen=True)
class SweepCell:
    arm: StudyArm
    seed: int | None

    def __str__(self) -> str:
        shown = asdict(self.arm) | {"seed": self.seed, "profile": Path(self.arm.profile).name}
        parts = (f"{k} {v}" for k, v in shown.items() if k != "learner" and (v or k == "seed"))
        return ", ".join([self.arm.learner, *parts]).removesuffix(", seed None")


def list_bundled_studies() -> dict[str, Path]:
    return {
        path.stem: path for path in sorted(profiles.find_bundled_folder("studies").glob("*.toml"))
    }


def locate_study(name: str) -> Path:
    if name in (known := list_bundled_studies()):
        return known[name]
    if (path := Path(name).expanduser()).is_file():
        return path
    raise build_unknown_error("study", name, known, "A path to your own TOML file works too.")


def load_study(path: Path, axes: Mapping[str, list[Any]], settings: StudyOverrides) -> StudySpec:
    """`axes` replace those of every grid, and `settings` beat every other."""
    study = profiles.validate(StudySpec, profiles.read_toml(path), str(path))

    def beside(name: str | None) -> str | None:
        there = name and (path.parent / name).exists()
        return str((path.parent / name).resolve()) if name and there else name

    grids = [
        grid.model_dump()
        | {"profile": list(map(beside, grid.profile))}
        | dict(axes)
        | {"settings": dict(flatten_keys(grid.settings)) | settings}
        for grid in study.grid
    ]
    changed = {"data": beside(study.data), "labels": beside(study.labels), "grid": grids}
    study = profiles.validate(StudySpec, study.model_dump() | changed, str(path))
    if problem := next(_problems(study), None):
        raise InputError(f"{path}: {problem}")
    return study


def _problems(study: StudySpec) -> Iterator[str]:
    if not (study.data or study.labels):
        yield "name a data set to log with `data`, or one to train on with `labels`."
    for cell in study.cells():
        if not study.data and (cell.arm.flip or cell.arm.draw):
            yield "`flip` and `draw` describe a log, so they need `data`."
        if study.data and study.interactions and (cell.arm.n or 0) > study.interactions:
            yield f"n is {cell.arm.n:,}, but the log has {study.interactions:,} `interactions`."
    arms = {cell.arm for cell in study.cells()}
    for table in study.tables:
        named = [(axis, value) for axis, values in table.where.items() for value in values]
        for column in table.columns:
            for change in (column.of, *(column.against or ())):
                named += [pair for pair in change.items() if pair[0] != "head"]
                if change.get("head", "last") not in ("selected", "last", "temperature"):
                    yield f"`head` is {change['head']!r}, not selected, last or temperature."
        for axis, value in named:
            if axis not in AXES:
                yield str(build_unknown_error("axis", axis, AXES))
            elif value != FIRST and not any(arm.has_value(axis, value) for arm in arms):
                yield f"a table names {axis} = {value!r}, which matches no cell."
        if not any(arm.matches(table.where) for arm in arms):
            yield f"a table's `where`, {table.where}, matches no cell."
