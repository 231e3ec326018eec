"""The options that several commands share, and the workspace that they describe."""

import shlex
import sys
import tomllib
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from decisiontool.cli.console import EventPrinter, print_message
from decisiontool.errors import InputError, join_names
from decisiontool.escaping import escape_controls

if TYPE_CHECKING:
    from decisiontool.workspace import Workspace

EXIT_CHECK_FAILED = 3
"""The exit code of a check that ran, and failed."""

WorkspaceFlag = Annotated[
    Path | None,
    typer.Option(
        "--workspace",
        metavar="DIR",
        help="The workspace. Default: $DECISIONTOOL_WORKSPACE, or ./.decisiontool.",
    ),
]
LogFlag = Annotated[
    str | None,
    typer.Option(
        "--log", metavar="NAME", help="The log. Default: $DECISIONTOOL_LOG, or the current one."
    ),
]
JsonFlag = Annotated[bool, typer.Option("--json", help="Print one JSON document, unrounded.")]
ProfileFlag = Annotated[
    str | None, typer.Option(metavar="NAME|FILE", help="A profile; see `decisiontool profiles`.")
]
NameFlag = Annotated[
    str | None, typer.Option("--name", metavar="NAME", help="A name for the result.")
]
HeadArgument = Annotated[
    str | None,
    typer.Argument(help="A run's name or id, or start, latest or live. Default: the newest run."),
]
MapFlag = Annotated[
    list[str] | None,
    typer.Option(
        "--map", metavar="FIELD=COLUMN", help="Read a field from this column; state=A+B joins two."
    ),
]
EncodingFlag = Annotated[
    str | None,
    typer.Option(metavar="NAME", help="The file's encoding, where it can't be worked out."),
]
OptionsFlag = Annotated[
    str | None,
    typer.Option(
        metavar="a,b,c|FILE",
        help="Options for rows that list none: names, or a file of names with descriptions.",
    ),
]
SetFlag = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Any profile key, as in head.scale=25."),
]
SampleFlag = Annotated[
    int | None, typer.Option(metavar="N", help="Only N records of the split, the same every time.")
]
FlipRateFlag = Annotated[
    str | None,
    typer.Option(
        metavar="F|auto",
        help="The share of outcomes that are logged wrongly. 0.3,0.02 gives that of wrong actions "
        "and that of right ones; auto estimates both.",
    ),
]
RuleFlag = Annotated[
    str | None,
    typer.Option(metavar="NAME", help="How to explore: none, epsilon, sharpened or inverse-gap."),
]
AuxiliaryFlag = Annotated[
    list[str] | None,
    typer.Option(
        metavar="DATASET|CHANNEL=FILE",
        help="Labels for an auxiliary channel: go_emotions, valuenet, value_eval, or your own, as "
        "in emotion=tone.csv. May be repeated.",
    ),
]
ReasonFlag = Annotated[
    str, typer.Option(metavar="TEXT", help="Why, for the record.", show_default=False)
]
SinceFlag = Annotated[
    str | None,
    typer.Option(
        metavar="DATE|AGE", help="Only the log's rows from then on: 2026-03-01, 30d, all."
    ),
]
UntilFlag = Annotated[
    str | None, typer.Option(metavar="DATE|AGE", help="Only the log's rows from before then.")
]
WhereFlag = Annotated[
    list[str] | None,
    typer.Option(
        metavar="FIELD=A,B",
        help="Only rows with such a value: a field of meta, or question, route, subject or group.",
    ),
]
ReuseFlag = Annotated[
    bool, typer.Option("--reuse", help="If a run has this --name already, keep it and succeed.")
]
YesFlag = Annotated[bool, typer.Option("--yes", "-y", help="Don't ask first.")]


def open_workspace(ctx: typer.Context, folder: Path | None, log: str | None = None) -> "Workspace":
    """`--workspace` and `--log` may also stand before the command's name."""
    from decisiontool.workspace import Workspace

    listener = EventPrinter()
    ctx.call_on_close(listener.close)
    before = ctx.find_root().params
    folder, log = folder or before.get("folder"), log or before.get("log")
    ctx.meta["flags"] = ["--workspace", str(folder)] if folder else []
    ctx.meta["log"] = log
    command = shlex.join(["decisiontool", *ctx.meta.get("arguments", sys.argv[1:])])
    return Workspace(folder, log=log, on_event=listener, command=command)


def suggest_next(ctx: typer.Context, *words: str, log: str | None = None) -> None:
    """Name the next command, with the flags that would keep it in this workspace and log."""
    log = log or ctx.meta["log"]
    flags = [*ctx.meta["flags"], *(["--log", log] if log else [])]
    print_message(shlex.join(["decisiontool", *words, *flags]), "Next: ", "dim")


def parse_pairs(flag: str, given: list[str] | None) -> dict[str, str]:
    found = {}
    for each in given or []:
        key, equals, value = each.partition("=")
        if not (key.strip() and equals):
            raise InputError(f"{flag} takes NAME=VALUE, not {each!r}.")
        found[key.strip()] = value.strip()
    return found


def parse_row_filter(
    since: str | None, until: str | None, where: list[str] | None
) -> dict[str, Any]:
    """A value with a comma may be one value, or several."""
    kept: dict[str, list[str]] = {}
    for each in where or []:
        ((key, text),) = parse_pairs("--where", [each]).items()
        values = [*(part.strip() for part in text.split(",")), *[text] * (", " in text)]
        kept.setdefault(key, []).extend(values)
    return {"since": since, "until": until, "where": kept}


def parse_overrides(given: list[str] | None) -> dict[str, Any]:
    return {key: _value(text) for key, text in parse_pairs("--set", given).items()}


def _value(text: str) -> Any:
    """As TOML reads it, except that text needs no quotes."""
    try:
        return tomllib.loads(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError:
        return text


def parse_column_map(given: list[str] | None) -> dict[str, str]:
    """A field that is mapped twice joins both columns."""
    mapped: dict[str, str] = {}
    for each in given or []:
        ((field, column),) = parse_pairs("--map", [each]).items()
        mapped[field] = f"{mapped[field]}+{column}" if field in mapped else column
    return mapped


def reject_conflicts(flag: str, others: dict[str, object]) -> None:
    if given := [name for name, value in others.items() if value]:
        raise InputError(f"{flag} can't be combined with {join_names(given)}.")


def confirm_removal(what_goes: str, yes: bool) -> None:
    if yes:
        return
    if not sys.stdin.isatty():
        raise InputError(f"This would remove {what_goes} for good. Add --yes to go ahead.")
    typer.confirm(escape_controls(f"Remove {what_goes} for good?"), abort=True, err=True)
