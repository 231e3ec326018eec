"""Loads and validates profiles: TOML files that name a head, its backbone and its settings."""

import tomllib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar, get_args

from pydantic import BaseModel, Field, PlainValidator, ValidationError

from decisiontool import flip_spec
from decisiontool.errors import InputError, build_unknown_error
from decisiontool_runtime.heads.wrapper_settings import QuestionHeadSettings
from decisiontool_runtime.schema.records import Kind
from decisiontool_runtime.settings import Settings as Settings

DEFAULT = "default"
LABEL_LEARNER = "full-sft"
AUTO_LEARNER = "auto"
AUTO_FOLDS = 5

LEARNER_REPLACEMENTS = {"caps-neighbours": "caps-log"}
"""For each removed learner that a stored run may name, the learner that continues the run."""

LABEL_TRAINING_DEFAULTS = {
    "learner": LABEL_LEARNER,
    "folds": 1,
    "flip_rate": 0.0,
    "several_right": False,
}


class TrainSettings(Settings):
    """The `[train]` table. docs/reference/settings.md is generated from its keys' docstrings."""

    learner: str = "caps-brier"
    """The training method, which is one of [the learners](../concepts/learners.md)."""
    seed: int = Field(default=0, ge=0, lt=2**32)
    """The random seed for new weights, batch order and noise."""
    epochs: float = Field(default=10.0, gt=0)
    """The number of passes over the training records."""
    min_steps: int = Field(default=200, ge=1)
    """The minimum number of steps. On a small log, it makes training run for more than `epochs`."""
    steps: int | None = Field(default=None, ge=1)
    """An exact number of steps, which overrides `epochs` and `min_steps`."""
    batch_size: int = Field(default=32, ge=1)
    """The number of records in each optimiser step."""
    micro_batch_size: int | None = Field(default=None, ge=1)
    """The number of records in each forward pass. Set it below `batch_size` to save memory. When
    several processes train, they divide the work between them."""
    learning_rate: float = Field(default=1e-3, gt=0)
    """The peak learning rate of AdamW."""
    warmup_steps: int = Field(default=20, ge=0)
    """The number of steps over which the learning rate rises to its peak."""
    warmup_share: float | None = Field(default=None, ge=0, le=1)
    """The length of the warm-up as a share of all steps, which overrides `warmup_steps`."""
    decay: Literal["linear", "cosine"] = "linear"
    """How the learning rate falls to 0 after the warm-up."""
    layer_rates: list[Annotated[float, Field(ge=0)]] | None = None
    """Multiples of `learning_rate` for the backbone's top layers or their adapters, starting with
    the top layer. Layers below the listed ones are frozen. If it is unset, every layer learns."""
    label_smoothing: float = Field(default=0.0, ge=0, lt=1)
    """The label smoothing that the learners `full-sft` and `full-brier` use."""
    auxiliary_weight: float = Field(default=0.3, gt=0)
    """The weight of each [auxiliary channel's](../research/deferral.md#auxiliary-channels) loss.
    The decision's own loss has weight 1."""
    weight_decay: float = Field(default=0.0, ge=0)
    """The weight decay of AdamW."""
    gradient_clip: float = Field(default=1.0, gt=0)
    """The norm to which gradients are clipped."""
    held_out: float = Field(default=0.1, gt=0, lt=1)
    """The share of interactions that is held out to choose the best checkpoint."""
    validation_records: int = Field(default=1000, ge=1)
    """With `--labels`, the maximum number of records used to choose the best checkpoint."""
    check_every: int = Field(default=50, ge=1)
    """The number of steps between checkpoints."""
    max_checks: int = Field(default=100, ge=1)
    """The maximum number of checkpoints. A long run scores checkpoints less often than
    `check_every`, so that training time stays linear in the log's size."""
    folds: int = Field(default=1, ge=1, le=20)
    """The number of cross-validation folds, up to 20. Above 1, training makes an ensemble with one
    head for each fold, and `held_out` is unused. The learner `auto` uses 5 folds unless this is
    above 1."""
    flip_rate: Annotated[flip_spec.FlipSpec, PlainValidator(flip_spec.validate_flip_spec)] = 0.0
    """The share of outcomes that are [logged wrongly](../concepts/noise.md): one rate, a list of
    two, or `"auto"`. The learner `auto` estimates it unless it is given."""
    tuning_profile: str | None = None
    """For the learner `auto`, the name of a profile that fine-tunes an encoder. The fine-tuned
    encoder is [kept only if it helps](../concepts/training.md#the-best-profile)."""
    several_right: bool = False
    """Whether to learn [each option's own chance of
    success](../concepts/heads.md#when-several-options-can-be-right), for tasks in which several
    options can be right."""
    source_cap: int = Field(default=6000, ge=1)
    """The maximum number of training questions taken from each source of a
    [mixture](../research/data-recipes.md#mixtures)."""


class ArmSettings(Settings):
    """The `[arm]` table, which sets how a bandit learner is trained on labelled rows."""

    group_size: int = Field(default=4, ge=2)
    """The number of actions sampled for each question."""
    epsilon: float = Field(default=0.1, ge=0, le=1)
    """The share of the sampling distribution that is uniform over the options."""
    kl: float = Field(default=0.02, ge=0)
    """The weight of the penalty KL(p ‖ the starting head), where p is the head being trained."""


def split_head_settings(
    head: Mapping[str, Any], origin: str
) -> tuple[dict[str, Any], dict[str, QuestionHeadSettings]]:
    """Split a `[head]` table into the main head's keys and the tables for question types."""
    by_kind = {
        kind: validate(QuestionHeadSettings, head[kind], origin, f"head.{kind}")
        for kind in get_args(Kind)
        if head.get(kind, False) is not False
    }
    return {key: value for key, value in head.items() if key not in get_args(Kind)}, by_kind


class ProfileConfig(Settings):
    """A profile's tables. The chosen plugins validate the `head` and `learner` tables."""

    description: str = ""
    extends: str | None = None
    head: dict[str, Any]
    learner: dict[str, Any] = Field(default_factory=dict)
    train: TrainSettings = TrainSettings()
    labels: dict[str, Any] = Field(default_factory=dict)
    """The keys of `train` that differ for `train --labels`."""
    refine: dict[str, Any] = Field(default_factory=dict)
    """The keys of `train` that differ for `refine`."""
    arm: ArmSettings = ArmSettings()


@dataclass(frozen=True)
class Profile:
    name: str
    origin: str
    """Where the profile's keys came from, for use in messages."""
    config: ProfileConfig
    llm: Mapping[str, Any] = field(default_factory=dict, compare=False)
    """The `[llm]` table. No run stores it, so an imported head can't send texts anywhere."""

    @property
    def head_type(self) -> str:
        return str(self.config.head["type"])

    @property
    def head_settings(self) -> dict[str, Any]:
        return {key: value for key, value in self.config.head.items() if key != "type"}

    def with_label_settings(self) -> "Profile":
        """Return the profile for training on labels, in which `[labels]` overrides `[train]`."""
        keys = self.config.train.model_dump() | LABEL_TRAINING_DEFAULTS | self.config.labels
        train = validate(TrainSettings, keys, self.origin, "labels")
        return replace(self, config=self.config.model_copy(update={"train": train}))


def find_bundled_folder(name: str = "profiles") -> Path:
    # importlib.resources would find the stale copy that an editable install leaves in
    # site-packages.
    package = Path(__file__).parent
    installed = package / f"_{name}"
    return installed if installed.is_dir() else package.parent / name


def list_available(workspace: Path) -> dict[str, Path]:
    """Return each profile's path by name. A workspace's profile hides a bundled one."""
    folders = (find_bundled_folder(), workspace / "profiles")
    return {path.stem: path for folder in folders for path in sorted(folder.glob("*.toml"))}


def locate(name: str, workspace: Path, beside: Path = Path()) -> Path:
    """Return the file of a named profile, or else treat `name` as a path relative to `beside`."""
    return locate_file("profile", name, list_available(workspace), beside)


def locate_file(noun: str, name: str, known: Mapping[str, Path], beside: Path = Path()) -> Path:
    if (path := known.get(name) or beside / Path(name).expanduser()).is_file():
        return path
    raise build_unknown_error(noun, name, known, "A path to your own TOML file works too.")


def make_reference(name: str, workspace: Path) -> str:
    """Return a name or an absolute path that finds this profile from any working directory."""
    return name if name in list_available(workspace) else str(locate(name, workspace).resolve())


def load(name: str, workspace: Path, overrides: Mapping[str, Any] | None = None) -> Profile:
    """Read a profile. `overrides` maps dotted keys, such as `train.epochs`, to values."""
    path = locate(name, workspace)
    return build(path.stem, str(path), _read_with_parents(path, workspace, ()), overrides or {})


def build(
    name: str, origin: str, tables: Mapping[str, Any], overrides: Mapping[str, Any]
) -> Profile:
    """Apply `overrides` to a profile's tables, and validate the result."""
    for dotted, value in overrides.items():
        for key in reversed(dotted.split(".")):
            value = {key: value}
        tables = _merge(tables, value)
    if overrides:
        origin += " with the settings given"
    config = validate(ProfileConfig, {k: v for k, v in tables.items() if k != "llm"}, origin)
    if not isinstance(llm := tables.get("llm", {}), dict):
        raise InputError(f"{origin}: llm must be a table, such as [llm] with url and model.")
    if not isinstance(config.head.get("type"), str):
        raise InputError(f'{origin}: head.type is missing. Add, say, type = "encoder" to [head].')
    profile = Profile(name, origin, config, llm)
    # This validates `[labels]` now, instead of when it is first used.
    profile.with_label_settings()
    validate(TrainSettings, config.refine, origin, "refine")
    return profile


def read_toml(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError) as error:
        raise InputError(f"{path} can't be read as UTF-8 TOML: {error}.") from error


def _read_with_parents(path: Path, workspace: Path, children: Sequence[Path]) -> dict[str, Any]:
    """Read a profile and those it extends. `children` are the files that led to this one."""
    if path.resolve() in children:
        raise InputError(f"{path}: this profile extends itself.")
    tables = read_toml(path)
    parent = tables.pop("extends", None)
    if parent is None:
        return tables
    parent_path = locate(str(parent), workspace, path.parent)
    bundled = find_bundled_folder() / parent_path.name
    if parent_path.resolve() in (path.resolve(), *children) and bundled.is_file():
        # A workspace's profile may extend the bundled profile that it hides.
        parent_path = bundled
    inherited = _read_with_parents(parent_path, workspace, [*children, path.resolve()])
    return _merge(inherited | {"description": ""}, tables)


def _merge(base: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    merged = dict(base)
    for key, value in changes.items():
        both_tables = isinstance(value, dict) and isinstance(base.get(key), dict)
        # A different type of head has different keys, so its table replaces the inherited one.
        if both_tables and key in get_args(Kind):
            both_tables = value.get("type") in (None, base[key].get("type"))
        merged[key] = _merge(base[key], value) if both_tables else value
    return merged


SettingsT = TypeVar("SettingsT", bound=BaseModel)


def validate(
    model: type[SettingsT], values: Mapping[str, Any], origin: str, table: str = ""
) -> SettingsT:
    """Validate a table against `model`. Raises an InputError that names every bad key."""
    try:
        return model.model_validate(values)
    except ValidationError as error:
        problems = []
        for detail in error.errors():
            *tables, key = path = [str(part) for part in detail["loc"]] or [""]
            dotted = ".".join(filter(None, [table, *path]))
            if detail["type"] == "extra_forbidden":
                prefix = dotted.removesuffix(key)
                keys = [prefix + name for name in _list_keys(model, tables)]
                problems.append(str(build_unknown_error("key", dotted, keys)))
            elif detail["type"] == "missing":
                problems.append(f"{dotted} is missing.")
            else:
                rule = detail["msg"].removeprefix("Input ").removeprefix("Value error, ")
                in_table = isinstance(detail["input"], dict) and detail["type"] == "value_error"
                start = (dotted or "it") if in_table else f"{dotted} is {detail['input']!r}, but"
                problems.append(f"{start} {rule}.")
        raise InputError(f"{origin}: {' '.join(problems)}") from error


def _list_keys(model: type[BaseModel], tables: Sequence[str]) -> list[str]:
    for table in tables:
        # Skip the parts of the path that are list indices.
        if table in model.model_fields:
            model = _find_model(model.model_fields[table].annotation) or model
    return list(model.model_fields)


def _find_model(annotation: object) -> type[BaseModel] | None:
    """Return the model class inside an annotation such as `list[Model] | None`."""
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return annotation
    return next(filter(None, map(_find_model, get_args(annotation))), None)
