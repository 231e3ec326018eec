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

from decisiontool import profiles, registry
from decisiontool.cli.main import app
from decisiontool.profiles import Settings
from decisiontool.training import refinement
from decisiontool_plugins.heads.cross_attention.media_encoders import MediaEncoderSettings
from decisiontool_plugins.heads.lora import LoraSettings

_NOTICE = "<!-- Made by docs/generate_reference.py. Change the code, and run `make docs`. -->"
_EVERYWHERE = ("--workspace", "--log", "--json")
_BOUNDS = {"gt": ">", "ge": "≥", "lt": "<", "le": "≤", "multiple_of": "a multiple of"}


def _table(titles: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [titles, ["---"] * len(titles), *rows]
    return "\n".join("| " + " | ".join(c.replace("|", "\\|") for c in row) + " |" for row in lines)


def _prose(text: str) -> str:
    """Help is plain text, in which a * or a <word> means itself."""
    pieces = " ".join(text.split()).split("`")
    pieces[::2] = [re.sub(r"([*<\[])", r"\\\1", piece) for piece in pieces[::2]]
    return "`".join(pieces)


def _leaves(command: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    if not hasattr(command, "commands"):
        yield name.strip(), command
        return
    for each in command.list_commands(None):
        yield from _leaves(command.commands[each], f"{name} {each}")


def _flags(command: Any, common: bool) -> list[tuple[str, str]]:
    context = command.context_class(command)
    own = (p for p in command.params if any(x in _EVERYWHERE for x in p.opts) == common)
    records = filter(None, (each.get_help_record(context) for each in own))
    return [(f"`{flag}`", _prose(meaning)) for flag, meaning in records]


def commands() -> Iterator[str]:
    leaves = dict(_leaves(typer.main.get_command(app)))
    yield "# Commands"
    yield " · ".join(f"[{name}](#{name.replace(' ', '-')})" for name in leaves)
    yield (
        "A command takes these too, where they apply. [Scripts](conventions.md) has the exit codes "
        "and the variables."
    )
    yield _table(["Flag", "Meaning"], _flags(leaves["train"], common=True))
    for name, command in leaves.items():
        yield f"## {name}"
        yield from map(_prose, inspect.cleandoc(command.help).split("\n\n"))
        if rows := _flags(command, common=False):
            yield _table(["Argument or flag", "Meaning"], rows)


def _meanings(model: type[Settings]) -> dict[str, str]:
    """The docstring under each key."""
    found = {}
    for own in reversed([each for each in model.__mro__ if issubclass(each, Settings)]):
        (definition,) = ast.parse(inspect.getsource(own)).body
        assert isinstance(definition, ast.ClassDef)
        for key, below in pairwise(definition.body):
            if isinstance(key, ast.AnnAssign) and isinstance(below, ast.Expr):
                found[ast.unparse(key.target)] = " ".join(ast.literal_eval(below.value).split())
    return found


def _choices(annotation: Any) -> list[str]:
    if get_origin(annotation) is Literal:
        return [f"`{json.dumps(value)}`" for value in get_args(annotation)]
    if annotation is bool:
        return ["`true`", "`false`"]
    parts = [each for each in get_args(annotation) if each is not NoneType]
    return [choice for each in parts for choice in _choices(each)]


def _row(key: str, field: FieldInfo, meaning: str) -> list[str]:
    default = "Required" if field.is_required() else ""
    if isinstance(field.default, str | float | int):
        default = f"`{json.dumps(field.default)}`"
    bounds = [
        f"{sign} {getattr(rule, name):,}"
        for rule in field.metadata
        for name, sign in _BOUNDS.items()
        if hasattr(rule, name)
    ]
    return [f"`{key}`", default, ", ".join(bounds or _choices(field.annotation)), meaning[:-1]]


def _keys(model: type[Settings]) -> str:
    meanings = _meanings(model)
    rows = (_row(key, field, meanings[key]) for key, field in model.model_fields.items())
    return _table(["Key", "Default", "Allowed", "Meaning"], rows)


def _listed(values: dict[str, Any]) -> str:
    return ", ".join(f"`{k} = {json.dumps(v)}`" for k, v in values.items() if v is not None)


def settings() -> Iterator[str]:
    yield "# Settings"
    yield (
        "Every key of a [profile](profiles.md). Defaults are those of one that extends nothing; "
        "`decisiontool profiles NAME` prints a profile's own."
    )
    yield from ("## `[train]`", _keys(profiles.TrainSettings), "## `[labels]`")
    yield (
        "Any keys of `[train]`, laid over it when `train --labels` makes a new head. They default "
        f"to {_listed(profiles.LABEL_TRAINING_DEFAULTS)}. A run that goes on `--from` another uses `[train]`, on "
        "a log or on labels."
    )
    yield "## `[refine]`"
    yield (
        "Any keys of `[train]`, laid over it by [`refine`](../research/deferral.md#refining). They default to "
        f"the published recipe: {_listed(refinement.DEFAULT_REFINE_SETTINGS)}."
    )
    yield from ("## `[arm]`", "For a bandit learner under `train --labels`.")
    yield _keys(profiles.ArmSettings)
    for name in ("encoder", "pair", "candidate", "letter"):
        yield f'## `[head]`, for `type = "{name}"`'
        yield _keys(registry.load("head", name).settings_type)
    yield from ("## `[head.lora]`", _keys(LoraSettings))
    yield from ("## `[head.images]`, `[head.audio]`, `[head.videos]`", _keys(MediaEncoderSettings))
    yield "## `[head.choice]`, `[head.noul]`, `[head.score]`, `[head.independent]`"
    yield (
        "[Another head](../concepts/heads.md#a-head-for-each-type) for that type, with these keys and its "
        "own. `noul = false` under `[head]` removes an inherited one."
    )
    yield _keys(profiles.QuestionHeadSettings)
    users = defaultdict(list)
    for name, learner in registry.load_all("learner").items():
        if learner.settings_type.model_fields and learner.__module__.startswith("decisiontool_"):
            users[learner.settings_type].append(f"`{name}`")
    for model, names in users.items():
        yield from (f"## `[learner]`, for {', '.join(names)}", _keys(model))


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
