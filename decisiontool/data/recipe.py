"""A source's recipe: where its rows are, and how each becomes a state with questions."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from decisiontool.profiles import Settings, read_toml, validate
from decisiontool.schema.records import Kind

PartitionName = Literal["train", "development", "calibration", "test"]
GroupCaps = dict[PartitionName, Annotated[int, Field(ge=1)]]


class QuestionRecipe(Settings):
    """A `[questions.NAME]` table."""

    type: Kind = "choice"
    instructions: str | None = None
    criteria: str | list[Any] | dict[str, Any] | None = None
    target: str
    target_is: Literal["answer", "index", "votes"] = "answer"
    values: dict[str, str] = Field(default_factory=dict)

    @model_validator(mode="after")
    def _has_options(self) -> Self:
        needs = self.type in ("score", "independent") or self.target_is == "index"
        if needs and self.criteria is None:
            raise ValueError("needs criteria")
        return self


class Recipe(Settings):
    """docs/research/data-recipes.md explains each key."""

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
    def _is_whole(self) -> Self:
        if bool(self.questions) != (self.state is not None):
            raise ValueError("needs both a state and questions, or neither")
        if isinstance(self.questions, str) != (self.targets is not None):
            raise ValueError("needs targets exactly when a column holds its questions")
        shaping = ("where", "requires", "group", "campaigns", "id", "split_column", "json_columns")
        if not self.questions and (given := [key for key in shaping if getattr(self, key)]):
            raise ValueError(f"has {given[0]}, which needs a state and questions too")
        return self

    @classmethod
    def read(cls, path: Path) -> Self:
        """Its `folder`, and a recipe that it `extends`, are relative to the file."""
        keys = read_toml(path)
        if (parent := keys.pop("extends", None)) is not None:
            keys = read_toml(path.parent / str(parent)) | keys
        own = validate(cls, keys, str(path))
        if own.folder is None:
            return own
        folder = path.parent / Path(own.folder).expanduser()
        return own.model_copy(update={"folder": str(folder.resolve())})
