"""The `decisiontool` command, and the one place where failures become messages and exit codes."""

import errno
import os
import sys
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from decisiontool.cli import (
    audit,
    dashboard,
    data,
    decide,
    evaluate,
    launcher,
    log,
    options,
    policy,
    report,
    runs,
    serve,
    sweep,
    train,
)
from decisiontool.cli.console import print_message
from decisiontool.cli.shared_flags import LogFlag, WorkspaceFlag
from decisiontool.errors import DecisionToolError, shorten_error

_ORDER = (
    "demo",
    "log",
    "options",
    "train",
    "select",
    "eval",
    "correct",
    "refine",
    "report",
    "dashboard",
    "diagnose",
    "policy",
    "decide",
    "serve",
    "audit",
    "sweep",
    "data",
    "runs",
    "backup",
    "profiles",
)


class _RootGroup(TyperGroup):
    def list_commands(self, ctx: Any) -> list[str]:
        """In the order of use."""
        return sorted(self.commands, key=_ORDER.index)

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        ctx.meta["arguments"] = list(args)
        return super().parse_args(ctx, args)

    def invoke(self, ctx: Any) -> Any:
        try:
            return super().invoke(ctx)
        except (typer.TyperException, typer.Exit, typer.Abort):
            raise
        except BrokenPipeError:
            # The reader has had enough, as `head` does. Python would complain again at exit.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            raise typer.Exit(0) from None
        except Exception as error:
            if os.environ.get("DECISIONTOOL_DEBUG", "0") not in ("", "0"):
                raise
            print_message(_message(error), "Error: ", "bold red", getattr(error, "details", ()))
            raise typer.Exit(getattr(error, "exit_code", 1)) from None


def _message(error: Exception) -> str:
    if isinstance(error, DecisionToolError):
        return error.summary
    if getattr(error, "errno", None) == errno.ENOSPC or "No space left" in str(error):
        return "The disk is full. Free some space and run the command again."
    if isinstance(error, OSError) and error.strerror:
        return f"Can't use {error.filename or 'a file'}: {error.strerror}."
    return (
        f"Unexpected {type(error).__name__}: {shorten_error(error)}. "
        "Run again with DECISIONTOOL_DEBUG=1 to see where."
    )


app = typer.Typer(
    name="decisiontool",
    cls=_RootGroup,
    no_args_is_help=True,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(f"decisiontool {version('decisiontool')}")
        raise typer.Exit


@app.callback()
def _root(
    folder: WorkspaceFlag = None,
    log: LogFlag = None,
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version."),
    ] = False,
) -> None:
    """Learn a calibrated decision head from a log of right and wrong outcomes.

    Start with `decisiontool demo`. With your own log: log import, train, select --promote, decide.
    """


app.add_typer(log.app, name="log")
app.add_typer(options.app, name="options")
app.add_typer(train.app)
app.add_typer(evaluate.app)
app.add_typer(report.app)
app.add_typer(dashboard.app)
app.add_typer(decide.app)
app.add_typer(serve.app)
app.add_typer(policy.app, name="policy")
app.add_typer(audit.app, name="audit")
app.add_typer(sweep.app)
app.add_typer(data.app, name="data")
app.add_typer(runs.app, name="runs")
app.command()(runs.backup)


def main() -> None:
    # A terminal that can't show a character should print a stand-in, not fail.
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):
            stream.reconfigure(errors="backslashreplace")
    launcher.run(lambda: app(prog_name="decisiontool"))
