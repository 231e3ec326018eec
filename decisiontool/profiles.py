"""Profiles: TOML files that name a head, its backbone and its training settings."""

import tomllib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, TypeVar, get_args

from pydantic import BaseModel, ConfigDict, Field, PlainValidator, ValidationError

from decisiontool import flip_spec
from decisiontool.errors import InputError, build_unknown_error

DEFAULT = "default"
LABEL_LEARNER = "full-sft"
AUTO_LEARNER = "auto"
AUTO_FOLDS = 5

LEARNER_REPLACEMENTS = {"caps-neighbours": "caps-log"}
"""For each learner that a stored run may name but that is gone, the one that continues the run."""

LABEL_TRAINING_DEFAULTS = {
    "learner": LABEL_LEARNER,
    "folds": 1,
    "flip_rate": 0.0,
    "several_right": False,
}
_QUESTION_TYPES = ("choice", "noul", "score", "independent")


class Settings(BaseModel):
    """The base of every table in a profile. Unknown keys and wrong types are refused."""

    model_config = ConfigDict(extra="forbid", frozen=True, strict=True, allow_inf_nan=False)

    legacy_defaults: ClassVar[Mapping[str, Any]] = {}
    """The values of newer keys for a head that was saved before those keys existed."""


class TrainSettings(Settings):
    """The `[train]` table. Its keys' docstrings, like a head's, make docs/reference/settings.md."""

    learner: str = "caps-brier"
    """One of [the learners](../concepts/learners.md)."""
    seed: int = Field(default=0, ge=0, lt=2**32)
    """Seeds new weights, batches and noise."""
    epochs: float = Field(default=10.0, gt=0)
    """Passes over the training records."""
    min_steps: int = Field(default=200, ge=1)
    """The fewest steps, for small logs."""
    steps: int | None = Field(default=None, ge=1)
    """An exact number of steps, in place of `epochs` and `min_steps`."""
    batch_size: int = Field(default=32, ge=1)
    """Records in a step."""
    micro_batch_size: int | None = Field(default=None, ge=1)
    """Records in a forward pass, to save memory. Several processes divide them."""
    learning_rate: float = Field(default=1e-3, gt=0)
    """AdamW's peak rate."""
    warmup_steps: int = Field(default=20, ge=0)
    """Steps over which the rate rises to its peak."""
    warmup_share: float | None = Field(default=None, ge=0, le=1)
    """The warm-up as a share of all the steps, in place of `warmup_steps`."""
    decay: Literal["linear", "cosine"] = "linear"
    """How the rate then falls to 0."""
    layer_rates: list[Annotated[float, Field(ge=0)]] | None = None
    """Multiples of `learning_rate` for the backbone's top layers, or their adapters, from the top.
    Those below are frozen. Without it, all learn."""
    label_smoothing: float = Field(default=0.0, ge=0, lt=1)
    """For `full-sft` and `full-brier`."""
    auxiliary_weight: float = Field(default=0.3, gt=0)
    """The weight of each [auxiliary channel's](../research/deferral.md#auxiliary-channels) loss, where the
    decision's has 1."""
    weight_decay: float = Field(default=0.0, ge=0)
    """AdamW's decay."""
    gradient_clip: float = Field(default=1.0, gt=0)
    """The largest gradient norm."""
    held_out: float = Field(default=0.1, gt=0, lt=1)
    """The share of interactions that chooses the checkpoint."""
    validation_records: int = Field(default=1000, ge=1)
    """With `--labels`, the most records that choose the checkpoint."""
    check_every: int = Field(default=50, ge=1)
    """Steps between checkpoints."""
    max_checks: int = Field(default=100, ge=1)
    """Long runs check less often, so that time stays linear in the log's size."""
    folds: int = Field(default=1, ge=1, le=20)
    """Above 1, an ensemble of that many heads, up to 20, and `held_out` is unused. The learner
    `auto` uses 5 unless this is above 1."""
    flip_rate: Annotated[flip_spec.FlipSpec, PlainValidator(flip_spec.validate_flip_spec)] = 0.0
    """The share of outcomes that are [logged wrongly](../concepts/noise.md): one rate, a list of two, or
    `"auto"`. The learner `auto` estimates it unless it is given."""
    tuning_profile: str | None = None
    """For the learner `auto`: a profile that fine-tunes an encoder, which is [tried and kept where
    it pays](../concepts/training.md#the-best-profile)."""
    several_right: bool = False
    """Learn [each option's own chance of
    success](../concepts/heads.md#when-several-options-can-be-right)."""
    source_cap: int = Field(default=6000, ge=1)
    """In a [mixture](../research/data-recipes.md#mixtures), the most training questions of one source."""


class ArmSettings(Settings):
    """The `[arm]` table: how a bandit learner meets labelled rows."""

    group_size: int = Field(default=4, ge=2)
    """Actions drawn for each question."""
    epsilon: float = Field(default=0.1, ge=0, le=1)
    """The uniform share of the distribution that they are drawn from."""
    kl: float = Field(default=0.02, ge=0)
    """The weight of KL(p ‖ the starting head)."""


class QuestionHeadSettings(Settings):
    """A table such as `[head.noul]`. Its other keys are that head's own."""

    model_config = ConfigDict(extra="allow")

    type: str
    """The kind of head."""
    rate: float = Field(default=1.0, ge=0)
    """It learns at this multiple of `learning_rate`."""

    @property
    def head_settings(self) -> dict[str, Any]:
        return dict(self.model_extra or {})


def split_head_settings(
    head: Mapping[str, Any], origin: str
) -> tuple[dict[str, Any], dict[str, QuestionHeadSettings]]:
    """A `[head]` table's own keys, and the heads that it names for some types of question."""
    others = {
        kind: validate(QuestionHeadSettings, head[kind], origin, f"head.{kind}")
        for kind in _QUESTION_TYPES
        if head.get(kind, False) is not False
    }
    return {key: value for key, value in head.items() if key not in _QUESTION_TYPES}, others


class ProfileConfig(Settings):
    """A profile's tables. The plugins that own `head` and `learner` check those two."""

    description: str = ""
    extends: str | None = None
    head: dict[str, Any]
    learner: dict[str, Any] = Field(default_factory=dict)
    train: TrainSettings = TrainSettings()
    labels: dict[str, Any] = Field(default_factory=dict)
    """The keys of `train` that differ for `train --labels`."""
    refine: dict[str, Any] = Field(default_factory=dict)
    """Those that differ for `refine`."""
    arm: ArmSettings = ArmSettings()


@dataclass(frozen=True)
class Profile:
    name: str
    origin: str
    """Where its keys came from, for messages."""
    config: ProfileConfig

    @property
    def head_type(self) -> str:
        return str(self.config.head["type"])

    @property
    def head_settings(self) -> dict[str, Any]:
        return {key: value for key, value in self.config.head.items() if key != "type"}

    def with_label_settings(self) -> "Profile":
        """With `[labels]` laid over `[train]`."""
        keys = self.config.train.model_dump() | LABEL_TRAINING_DEFAULTS | self.config.labels
        train = validate(TrainSettings, keys, self.origin, "labels")
        return replace(self, config=self.config.model_copy(update={"train": train}))


def find_bundled_folder(name: str = "profiles") -> Path:
    # Not importlib.resources: an editable install leaves a stale copy in site-packages.
    package = Path(__file__).parent
    installed = package / f"_{name}"
    return installed if installed.is_dir() else package.parent / name


def list_available(workspace: Path) -> dict[str, Path]:
    """Profiles by name. One in the workspace's `profiles` folder hides a bundled one."""
    folders = (find_bundled_folder(), workspace / "profiles")
    return {path.stem: path for folder in folders for path in sorted(folder.glob("*.toml"))}


def locate(name: str, workspace: Path, beside: Path = Path()) -> Path:
    """The file of a profile's name, or of a path that is relative to `beside`."""
    known = list_available(workspace)
    if name in known:
        return known[name]
    path = beside / Path(name).expanduser()
    if path.is_file():
        return path
    raise build_unknown_error("profile", name, known, "A path to your own TOML file works too.")


def make_reference(name: str, workspace: Path) -> str:
    """How to name this profile later, from any folder."""
    return name if name in list_available(workspace) else str(locate(name, workspace).resolve())


def load(name: str, workspace: Path, overrides: Mapping[str, Any] | None = None) -> Profile:
    """Read a profile. `overrides` maps dotted keys, such as `train.epochs`, to values."""
    path = locate(name, workspace)
    return build(path.stem, str(path), _read(path, workspace, ()), overrides or {})


def build(
    name: str, origin: str, tables: Mapping[str, Any], overrides: Mapping[str, Any]
) -> Profile:
    for dotted, value in overrides.items():
        for key in reversed(dotted.split(".")):
            value = {key: value}
        tables = _merged(tables, value)
    if overrides:
        origin += " with the settings given"
    recipe = validate(ProfileConfig, tables, origin)
    if not isinstance(recipe.head.get("type"), str):
        raise InputError(f'{origin}: head.type is missing. Add, say, type = "encoder" to [head].')
    profile = Profile(name, origin, recipe)
    profile.with_label_settings()  # So that a mistake there shows now.
    validate(TrainSettings, recipe.refine, origin, "refine")
    return profile


def read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise InputError(f"{path} can't be read as UTF-8 TOML: {error}.") from error


def _read(path: Path, workspace: Path, children: Sequence[Path]) -> dict[str, Any]:
    if path.resolve() in children:
        raise InputError(f"{path}: this profile extends itself.")
    tables = read_toml(path)
    parent = tables.pop("extends", None)
    if parent is None:
        return tables
    parent_path = locate(str(parent), workspace, path.parent)
    bundled = find_bundled_folder() / parent_path.name
    if parent_path.resolve() in (path.resolve(), *children) and bundled.is_file():
        parent_path = bundled  # A workspace's `default` may extend the one that it hides.
    inherited = _read(parent_path, workspace, [*children, path.resolve()])
    return _merged(inherited | {"description": ""}, tables)


def _merged(base: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    merged = dict(base)
    for key, value in changes.items():
        both_tables = isinstance(value, dict) and isinstance(base.get(key), dict)
        # Another type of head has other keys.
        if both_tables and key in _QUESTION_TYPES:
            both_tables = value.get("type") in (None, base[key].get("type"))
        merged[key] = _merged(base[key], value) if both_tables else value
    return merged


SettingsT = TypeVar("SettingsT", bound=BaseModel)


def validate(
    model: type[SettingsT], values: Mapping[str, Any], origin: str, table: str = ""
) -> SettingsT:
    """Check a table, naming every bad key at once."""
    try:
        return model.model_validate(values)
    except ValidationError as error:
        problems = []
        for detail in error.errors():
            *tables, key = path = [str(part) for part in detail["loc"]] or [""]
            dotted = ".".join(filter(None, [table, *path]))
            if detail["type"] == "extra_forbidden":
                prefix = dotted.removesuffix(key)
                keys = [prefix + name for name in _keys(model, tables)]
                problems.append(str(build_unknown_error("key", dotted, keys)))
            elif detail["type"] == "missing":
                problems.append(f"{dotted} is missing.")
            else:
                rule = detail["msg"].removeprefix("Input ").removeprefix("Value error, ")
                whole = isinstance(detail["input"], dict) and detail["type"] == "value_error"
                given = f"{dotted or 'it'}" if whole else f"{dotted} is {detail['input']!r}, but"
                problems.append(f"{given} {rule}.")
        raise InputError(f"{origin}: {' '.join(problems)}") from error


def _keys(model: type[BaseModel], tables: Sequence[str]) -> list[str]:
    for table in tables:
        if table in model.model_fields:  # Not a place in a list.
            model = _model_in(model.model_fields[table].annotation) or model
    return list(model.model_fields)


def _model_in(annotation: object) -> type[BaseModel] | None:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return annotation
    return next(filter(None, map(_model_in, get_args(annotation))), None)
