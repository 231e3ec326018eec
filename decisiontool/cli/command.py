"""What all commands share: the common flags, the workspace that they name, and the output."""

import inspect
import shlex
import sys
from collections.abc import Callable, Iterable
from copy import copy
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, get_args

import typer

from decisiontool.cli.console import EventPrinter, print_json, print_message, print_page
from decisiontool.cli.flags import FlagGroup, LogFlag, WorkspaceFlag, flag
from decisiontool.cli.help_layout import HeadedCommand, HeadedGroup
from decisiontool.errors import InputError
from decisiontool.report.blocks import PageBlock

if TYPE_CHECKING:
    from decisiontool.workspace import Workspace

EXIT_CHECK_FAILED = 3
"""The exit code of a check that ran and failed."""

_JsonFlag = Annotated[bool, flag("Print the whole result as JSON, unrounded.", "--json")]
_VerboseFlag = Annotated[bool, flag("Show the details behind the result.", "--verbose")]


@dataclass
class Invocation:
    """One run of a command, with the values of the common flags."""

    ctx: typer.Context
    folder: Path | None
    log: str | None = None
    as_json: bool = False
    verbose: bool = False

    def __post_init__(self) -> None:
        # --workspace and --log may also come before the command's name.
        root_flags = self.ctx.find_root().params
        self.folder = self.folder or root_flags.get("folder")
        self.log = self.log or root_flags.get("log")

    @cached_property
    def workspace(self) -> "Workspace":
        from decisiontool.workspace import Workspace

        printer = EventPrinter()
        self.ctx.call_on_close(printer.close)
        typed = shlex.join(["decisiontool", *self.ctx.meta.get("arguments", sys.argv[1:])])
        return Workspace(self.folder, log=self.log, on_event=printer, command=typed)

    def show(self, result: object, page: Iterable[PageBlock] = (), passed: bool = True) -> None:
        """Print the page, or the result under --json. Exit with 3 if a check didn't pass."""
        if self.as_json:
            print_json(result)
        else:
            print_page(page, self.verbose)
        if not passed:
            raise typer.Exit(EXIT_CHECK_FAILED)

    def suggest(self, *words: str, log: str | None = None) -> None:
        """Print the next command to run, with the flags that keep it in this workspace and log."""
        scope = {"--workspace": self.folder, "--log": log or self.log}
        flags = [word for name, value in scope.items() if value for word in (name, str(value))]
        print_message(shlex.join(["decisiontool", *words, *flags]), "Next: ", "dim")

    def reject_shared_stdout(self, output: str) -> None:
        """Raise InputError if both --json and the exported rows would go to stdout."""
        if self.as_json and output == "-":
            raise InputError(
                "--json and the rows can't both go to stdout. Name a file for the rows."
            )


def make_group(help: str, cls: type[HeadedGroup] = HeadedGroup) -> typer.Typer:
    """Return a group of subcommands, such as `decisiontool log`."""
    return typer.Typer(help=help, cls=cls, no_args_is_help=True)


def command(
    app: typer.Typer,
    name: str | None = None,
    *,
    log_flag: object = LogFlag,
    has_output: bool = True,
    cls: type[HeadedCommand] = HeadedCommand,
) -> Callable[[Callable[..., None]], None]:
    """Register a function as a command of `app`, and add the common flags to its own.

    The function's first parameter receives an `Invocation`. A parameter that is annotated with a
    `FlagGroup` stands for all of that group's flags. Keyword-only parameters are listed under
    "Advanced" in `--help`.

    Args:
        log_flag: The annotation of --log, or None for a command that acts on no single log.
        has_output: Whether the command takes --json and --verbose.
    """
    common: dict[str, tuple[object, object]] = {"folder": (WorkspaceFlag, None)}
    if log_flag:
        common["log"] = (log_flag, None)
    if has_output:
        common |= {"as_json": (_JsonFlag, False), "verbose": (_VerboseFlag, False)}

    def register(function: Callable[..., None]) -> None:
        flags, groups = _expand_groups(function)
        flags += [_make_parameter(key, *declaration) for key, declaration in common.items()]
        flags.append(_make_parameter("ctx", typer.Context))

        def run(ctx: typer.Context, **values: Any) -> None:
            invocation = Invocation(ctx, **{key: values.pop(key) for key in common})
            parsed = {
                key: group.parse(**{member.name: values.pop(member.name) for member in group.flags})
                for key, group in groups.items()
            }
            function(invocation, **values, **parsed)

        # Typer reads a command's flags from these two attributes.
        run.__signature__ = inspect.Signature(flags)  # type: ignore[attr-defined]
        run.__annotations__ = {parameter.name: parameter.annotation for parameter in flags}
        app.command(name or function.__name__, cls=cls, help=inspect.getdoc(function))(run)

    return register


def _expand_groups(
    function: Callable[..., None],
) -> tuple[list[inspect.Parameter], dict[str, FlagGroup]]:
    """Return a command's flags followed by those of its groups, and the groups by parameter."""
    flags, group_flags, groups = [], [], {}
    for parameter in list(inspect.signature(function).parameters.values())[1:]:
        heading = "Advanced" if parameter.kind is parameter.KEYWORD_ONLY else "Flags"
        if isinstance(group := get_args(parameter.annotation)[1], FlagGroup):
            groups[parameter.name] = group
            group_flags += [
                _set_heading(member, group.heading or heading) for member in group.flags
            ]
        else:
            flags.append(_set_heading(parameter, heading))
    return flags + group_flags, groups


def _set_heading(parameter: inspect.Parameter, heading: str) -> inspect.Parameter:
    value_type, shared = get_args(parameter.annotation)
    declaration = copy(shared)  # Another command may list the same flag under another heading.
    declaration.rich_help_panel = heading
    return _make_parameter(parameter.name, Annotated[value_type, declaration], parameter.default)


def _make_parameter(
    name: str, annotation: object, default: object = inspect.Parameter.empty
) -> inspect.Parameter:
    kind = inspect.Parameter.KEYWORD_ONLY
    return inspect.Parameter(name, kind, default=default, annotation=annotation)
