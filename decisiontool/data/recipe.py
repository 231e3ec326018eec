"""Defines a recipe, which says where a data set's rows are and how each row becomes a record."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from decisiontool.profiles import Settings, read_toml, validate
from decisiontool_runtime.schema.records import Kind

PartitionName = Literal["train", "development", "calibration", "test"]
GroupCaps = dict[PartitionName, Annotated[int, Field(ge=1)]]


class QuestionRecipe(Settings):
    """A recipe's `[questions.NAME]` table."""

    type: Kind = "choice"
    instructions: str | None = None
    criteria: str | list[Any] | dict[str, Any] | None = None
    target: str
    target_is: Literal["answer", "index", "votes"] = "answer"
    values: dict[str, str] = Field(default_factory=dict)

    @model_validator(mode="after")
    def _check_criteria(self) -> Self:
        needs = self.type in ("score", "independent") or self.target_is == "index"
        if needs and self.criteria is None:
            raise ValueError("needs criteria")
        return self


class Recipe(Settings):
    """The keys of a recipe file, which docs/research/data-recipes.md explains."""

    description: str = ""
    licence: str = "not stated"
    credit: str = ""
    url: str = ""
    caveat: str = ""
    public: bool = False

    hub: str | None = None
    config: str | None = None
    revision: str | None = None
    data_dir: str | None = None
    folder: str | None = None
    local_name: str | None = None
    files: dict[str, str] = Field(default_factory=dict)
    quoting: bool = True
    sha256: dict[str, str] = Field(default_factory=dict)
    splits: dict[str, str] = Field(default_factory=dict)
    split_column: str | None = None
    where: dict[str, list[Any]] = Field(default_factory=dict)
    requires: list[str] = Field(default_factory=list)

    state: str | dict[str, Any] | None = None
    json_columns: list[str] = Field(default_factory=list)
    questions: str | dict[str, QuestionRecipe] = Field(default_factory=dict)
    targets: str | None = None
    id: str | None = None
    language: str = ""
    language_codes: dict[str, str] = Field(default_factory=dict)

    group: list[str] = Field(default_factory=list)
    family: str | None = None
    campaigns: bool = False
    most_groups: GroupCaps = Field(default_factory=dict)

    columns: dict[str, str] = Field(default_factory=dict)
    options: int | None = Field(default=None, ge=3)

    @model_validator(mode="after")
    def _check_complete(self) -> Self:
        if bool(self.questions) != (self.state is not None):
            raise ValueError("needs both a state and questions, or neither")
        if isinstance(self.questions, str) != (self.targets is not None):
            raise ValueError("must have targets if questions names a column, and not otherwise")
        row_keys = ("where", "requires", "group", "campaigns", "id", "split_column", "json_columns")
        if not self.questions and (used := [key for key in row_keys if getattr(self, key)]):
            raise ValueError(f"has {used[0]}, which needs a state and questions too")
        return self

    @classmethod
    def read(cls, path: Path) -> Self:
        """Read a recipe file. Its `folder` and `extends` paths are relative to the file."""
        keys = read_toml(path)
        if (parent := keys.pop("extends", None)) is not None:
            keys = read_toml(path.parent / str(parent)) | keys
        recipe = validate(cls, keys, str(path))
        if recipe.folder is None:
            return recipe
        folder = path.parent / Path(recipe.folder).expanduser()
        return recipe.model_copy(update={"folder": str(folder.resolve())})
