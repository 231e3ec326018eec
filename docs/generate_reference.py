"""Writes commands.md and settings.md from the code. Run `make docs` after changing either."""

import ast
import inspect
import json
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from pathlib import Path
from types import NoneType
from typing import Any, Literal, get_args, get_origin

import typer
from pydantic.fields import FieldInfo
from typer.core import TyperGroup

from decisiontool import profiles, registry
from decisiontool.cli.help_layout import list_flags_by_heading
from decisiontool.cli.main import app
from decisiontool.learning.encoders.settings import LoraSettings
from decisiontool.llm.settings import LlmSettings
from decisiontool.profiles import Settings
from decisiontool.training import refinement
from decisiontool_plugins.heads.cross_attention.media_encoders import MediaEncoderSettings
from decisiontool_runtime.heads.wrapper_settings import QuestionHeadSettings

_NOTICE = "<!-- Made by docs/generate_reference.py. Change the code, and run `make docs`. -->"
_BOUNDS = {"gt": ">", "ge": "≥", "lt": "<", "le": "≤", "multiple_of": "a multiple of"}


def _format_table(titles: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [titles, ["---"] * len(titles), *rows]
    return "\n".join("| " + " | ".join(c.replace("|", "\\|") for c in row) + " |" for row in lines)


def _escape_help(text: str) -> str:
    """Escape help text for Markdown, because a * or a <word> in it is meant literally."""
    pieces = " ".join(text.split()).split("`")
    pieces[::2] = [re.sub(r"([*<\[])", r"\\\1", piece) for piece in pieces[::2]]
    return "`".join(pieces)


def _walk_commands(command: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    if not isinstance(command, TyperGroup):
        yield name.strip(), command
        return
    for child in command.list_commands(command.context_class(command)):
        yield from _walk_commands(command.commands[child], f"{name} {child}")


def _list_flags(command: Any) -> dict[str, list[tuple[str, str]]]:
    """Return the table rows of a command's flags, by the heading that `--help` gives them."""
    sections = list_flags_by_heading(command, command.context_class(command))
    return {
        heading: [(f"`{flag}`", _escape_help(meaning)) for flag, meaning in records]
        for heading, records in sections.items()
    }


def commands() -> Iterator[str]:
    root: Any = typer.main.get_command(app)
    leaves = dict(_walk_commands(root))
    yield "# Commands"
    for heading, groups in root.list_commands_by_heading().items():
        names = (name for name in leaves if name.split()[0] in groups)
        yield f"**{heading}:** " + " · ".join(f"[{n}](#{n.replace(' ', '-')})" for n in names)
    yield (
        "Every command also takes these flags, where they apply. "
        "[Conventions](conventions.md) lists "
        "the exit codes and the environment variables."
    )
    common = _list_flags(leaves["train"])["Common"]
    yield _format_table(["Flag", "Meaning"], common)
    for name, command in leaves.items():
        yield f"## {name}"
        yield from map(_escape_help, inspect.cleandoc(command.help).split("\n\n"))
        for heading, rows in _list_flags(command).items():
            if specific := [row for row in rows if row not in common]:
                yield _format_table([heading, "Meaning"], specific)


def _read_meanings(model: type[Settings]) -> dict[str, str]:
    """Return the docstring under each key of a settings class and its bases."""
    meanings = {}
    for cls in reversed([cls for cls in model.__mro__ if issubclass(cls, Settings)]):
        (definition,) = ast.parse(inspect.getsource(cls)).body
        assert isinstance(definition, ast.ClassDef)
        for key, below in pairwise(definition.body):
            if isinstance(key, ast.AnnAssign) and isinstance(below, ast.Expr):
                meanings[ast.unparse(key.target)] = " ".join(ast.literal_eval(below.value).split())
    return meanings


def _list_choices(annotation: Any) -> list[str]:
    if get_origin(annotation) is Literal:
        return [f"`{json.dumps(value)}`" for value in get_args(annotation)]
    if annotation is bool:
        return ["`true`", "`false`"]
    parts = [part for part in get_args(annotation) if part is not NoneType]
    return [choice for part in parts for choice in _list_choices(part)]


def _format_setting(key: str, field: FieldInfo, meaning: str) -> list[str]:
    default = "Required" if field.is_required() else ""
    if isinstance(field.default, str | float | int):
        default = f"`{json.dumps(field.default)}`"
    bounds = [
        f"{sign} {getattr(rule, name):,}"
        for rule in field.metadata
        for name, sign in _BOUNDS.items()
        if hasattr(rule, name)
    ]
    return [f"`{key}`", default, ", ".join(bounds or _list_choices(field.annotation)), meaning[:-1]]


def _tabulate_settings(model: type[Settings]) -> str:
    meanings = _read_meanings(model)
    rows = (_format_setting(key, field, meanings[key]) for key, field in model.model_fields.items())
    return _format_table(["Key", "Default", "Allowed", "Meaning"], rows)


def _format_values(values: dict[str, Any]) -> str:
    return ", ".join(f"`{k} = {json.dumps(v)}`" for k, v in values.items() if v is not None)


def settings() -> Iterator[str]:
    yield "# Settings"
    yield (
        "This page lists every key of a [profile](profiles.md). The defaults are those of a "
        "profile that extends no other. `decisiontool profiles NAME` prints a profile's own values."
    )
    yield from ("## `[train]`", _tabulate_settings(profiles.TrainSettings), "## `[labels]`")
    yield (
        "This table takes any key of `[train]`, and overrides it when `train --labels` makes a new "
        f"head. The defaults are {_format_values(profiles.LABEL_TRAINING_DEFAULTS)}. A run "
        "that continues `--from` another run uses `[train]`, whether on a log or on labels."
    )
    yield "## `[refine]`"
    yield (
        "This table takes any key of `[train]`, and overrides it for "
        "[`refine`](../research/deferral.md#refining). The defaults are the published recipe: "
        f"{_format_values(refinement.DEFAULT_REFINE_SETTINGS)}."
    )
    yield from ("## `[arm]`", "These keys apply to a bandit learner under `train --labels`.")
    yield _tabulate_settings(profiles.ArmSettings)
    yield "## `[llm]`"
    yield "These keys name a [cascade's](../concepts/cascades.md) language model."
    yield _tabulate_settings(LlmSettings)
    for name in ("encoder", "pair", "candidate", "letter"):
        yield f'## `[head]`, for `type = "{name}"`'
        yield _tabulate_settings(registry.load("head", name).settings_type)
    yield from ("## `[head.lora]`", _tabulate_settings(LoraSettings))
    yield from (
        "## `[head.images]`, `[head.audio]`, `[head.videos]`",
        _tabulate_settings(MediaEncoderSettings),
    )
    yield "## `[head.choice]`, `[head.noul]`, `[head.score]`, `[head.independent]`"
    yield (
        "Each of these tables sets [a separate head](../concepts/heads.md#a-head-for-each-type) "
        "for that type of question. It takes the keys below, and those of its head type. "
        "`noul = false` under `[head]` removes an inherited head."
    )
    yield _tabulate_settings(QuestionHeadSettings)
    learners_by_settings = defaultdict(list)
    for name, learner in registry.load_all("learner").items():
        if learner.settings_type.model_fields and learner.__module__.startswith("decisiontool_"):
            learners_by_settings[learner.settings_type].append(f"`{name}`")
    for model, names in learners_by_settings.items():
        yield from (f"## `[learner]`, for {', '.join(names)}", _tabulate_settings(model))


def pages() -> dict[Path, str]:
    return {
        Path(__file__).with_name("reference") / f"{page.__name__}.md": "\n\n".join(
            [_NOTICE, *page()]
        )
        + "\n"
        for page in (commands, settings)
    }


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text, encoding="utf-8")
