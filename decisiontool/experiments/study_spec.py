"""Loads and validates a study: a TOML file with a grid of training runs and tables to report.

docs/research/studies.md explains every key.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from itertools import product
from pathlib import Path
from typing import Annotated, Any, Literal, TypeAlias, TypeVar, get_args

from pydantic import BeforeValidator, Field

from decisiontool import profiles
from decisiontool.dotted_keys import flatten_keys
from decisiontool.errors import InputError, build_unknown_error
from decisiontool.profiles import Settings
from decisiontool_runtime.schema.records import Kind

START = "start"
"""The learner name for the untouched head that the other learners start from."""

FIRST = "first"
"""In `against` and `of`, this stands for the first value of an axis."""

LABELS_PREFIX = "labels:"
"""The prefix of a split name that refers to the study's `labels` instead of its `data`."""

T = TypeVar("T")
OneOrMany: TypeAlias = Annotated[
    list[T], BeforeValidator(lambda v: v if isinstance(v, list) else [v]), Field(min_length=1)
]
StudyOverrides: TypeAlias = dict[str, Any]
HeadVariant: TypeAlias = Literal["selected", "last", "temperature"]


class GridSpec(Settings):
    """A `[grid]` table. Every combination of its values is one cell."""

    learner: OneOrMany[str]
    n: OneOrMany[Annotated[int, Field(ge=1)]] | None = None
    seed: OneOrMany[Annotated[int, Field(ge=0)]] = Field([0, 1, 2])
    flip: OneOrMany[Annotated[float, Field(ge=0, le=1)]] = Field([0.0])
    draw: OneOrMany[Annotated[int, Field(ge=0)]] = Field([0])
    profile: OneOrMany[str] = Field(["encoder"])
    variant: str = ""
    settings: StudyOverrides = Field(default_factory=dict)


class StudyColumnSpec(Settings):
    """One entry of a table's `columns`."""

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
        """The tables to report. A table that asks for nothing gets the default columns."""
        default = [StudyColumnSpec(metric=name) for name in ("accuracy", "ece", "aurc")]
        default.append(StudyColumnSpec(metric="accuracy", against=[{"learner": FIRST}]))
        return [
            spec
            if spec.columns or spec.rewards_on
            else spec.model_copy(update={"columns": default})
            for spec in self.table or [StudyTableSpec()]
        ]

    def cells(self) -> dict["SweepCell", StudyOverrides]:
        """Return each cell, with the settings that override its profile."""
        cells: dict[SweepCell, StudyOverrides] = {}
        for grid in self.grid:
            overrides = dict(flatten_keys(self.settings)) | dict(flatten_keys(grid.settings))
            sizes: list[int | None] = [*grid.n] if grid.n else [None]
            axes = (grid.profile, grid.draw, grid.flip, sizes, grid.learner, grid.seed)
            for profile, draw, flip, n, learner, seed in product(*axes):
                arm = StudyArm(profile, draw, float(flip), n, learner, grid.variant)
                cell = SweepCell(arm, seed)
                if learner == START:
                    # A log has one logger, whichever seeds are trained on that log.
                    cell = SweepCell(replace(arm, n=None), None if self.data else seed)
                if cells.setdefault(cell, overrides) != overrides:
                    raise InputError(
                        f"Two grids give the cell {cell} different settings. Give one a `variant`."
                    )
        return cells


@dataclass(frozen=True)
class StudyArm:
    """A group of cells that differ only in their seed. It is one row of a table."""

    profile: str
    draw: int
    flip: float
    n: int | None
    learner: str
    variant: str

    def has_value(self, axis: str, value: object) -> bool:
        """Return whether `axis` has this value. A profile's path also matches its file name."""
        actual = getattr(self, axis)
        return Path(str(value)).stem == Path(actual).stem if axis == "profile" else value == actual

    def matches(self, where: Mapping[str, list[Any]]) -> bool:
        """Return whether `where` selects this arm. A `start` arm has no n, so any n matches it."""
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
    folder = profiles.find_bundled_folder("studies")
    return {path.stem: path for path in sorted(folder.glob("*.toml"))}


def locate_study(name: str) -> Path:
    """Return the file of a bundled study, or else treat `name` as a path."""
    return profiles.locate_file("study", name, list_bundled_studies())


def load_study(
    path: Path,
    profile_names: Sequence[str] = (),
    seeds: Sequence[int] = (),
    settings: Mapping[str, Any] | None = None,
) -> StudySpec:
    """Read and validate a study.

    If given, `profile_names` and `seeds` replace those of every grid, and `settings` override all
    of the study's own.
    """
    study = profiles.validate(StudySpec, profiles.read_toml(path), str(path))

    def resolve(name: str | None) -> str | None:
        """Return an absolute path if `name` exists next to the study's file, or else `name`."""
        return str(file.resolve()) if name and (file := path.parent / name).exists() else name

    grids = [
        grid.model_dump()
        | {"profile": list(profile_names or map(resolve, grid.profile))}
        | {"seed": list(seeds or grid.seed)}
        | {"settings": dict(flatten_keys(grid.settings)) | dict(settings or {})}
        for grid in study.grid
    ]
    changed = {"data": resolve(study.data), "labels": resolve(study.labels), "grid": grids}
    study = profiles.validate(StudySpec, study.model_dump() | changed, str(path))
    if problem := next(_find_problems(study), None):
        raise InputError(f"{path}: {problem}")
    return study


def _find_problems(study: StudySpec) -> Iterator[str]:
    """Yield a message for each way in which the study's keys contradict each other."""
    if not (study.data or study.labels):
        yield "name a data set to log with `data`, or one to train on with `labels`."
    arms = [cell.arm for cell in study.cells()]
    for arm in arms:
        if not study.data and (arm.flip or arm.draw):
            yield "`flip` and `draw` describe a log, so they need `data`."
        if study.data and study.interactions and (arm.n or 0) > study.interactions:
            yield f"n is {arm.n:,}, but the log has {study.interactions:,} `interactions`."
    for table in study.tables:
        references = [(axis, value) for axis, values in table.where.items() for value in values]
        for column in table.columns:
            for change in (column.of, *(column.against or ())):
                references += [pair for pair in change.items() if pair[0] != "head"]
                if change.get("head", "last") not in get_args(HeadVariant):
                    yield f"`head` is {change['head']!r}, not selected, last or temperature."
        for axis, value in references:
            if axis not in AXES:
                yield str(build_unknown_error("axis", axis, AXES))
            elif value != FIRST and not any(arm.has_value(axis, value) for arm in arms):
                yield f"a table names {axis} = {value!r}, which matches no cell."
        if not any(arm.matches(table.where) for arm in arms):
            yield f"a table's `where`, {table.where}, matches no cell."
