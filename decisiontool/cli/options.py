"""`decisiontool options ...`"""

from typing import Annotated

import typer

from decisiontool.cli.console import print_result
from decisiontool.cli.shared_flags import JsonFlag, LogFlag, WorkspaceFlag, open_workspace

app = typer.Typer(no_args_is_help=True, help="List, add, rename, merge and retire options.")

OptionArgument = Annotated[str, typer.Argument(help="An option's name, or a former one.")]
QuestionFlag = Annotated[
    str | None, typer.Option(metavar="NAME", help="Its question, where the log has several.")
]
EffectiveSinceFlag = Annotated[
    str | None, typer.Option(metavar="DATE|AGE", help="If it was earlier than now: for imports.")
]


@app.command("list")
def list_options(
    ctx: typer.Context,
    question: QuestionFlag = None,
    folder: WorkspaceFlag = None,
    log: LogFlag = None,
    as_json: JsonFlag = False,
) -> None:
    """List the log's options, past and present."""
    from decisiontool.report.pages import policies

    found = open_workspace(ctx, folder, log).list_options(question=question)
    print_result({"options": found}, policies.describe_options(found), as_json)


@app.command()
def add(
    ctx: typer.Context,
    name: Annotated[str, typer.Argument(help="A new name, or an option to describe or restore.")],
    description: Annotated[
        str | None, typer.Option(metavar="TEXT", help="What belongs there. Heads read this.")
    ] = None,
    since: EffectiveSinceFlag = None,
    question: QuestionFlag = None,
    folder: WorkspaceFlag = None,
    log: LogFlag = None,
    as_json: JsonFlag = False,
) -> None:
    """Offer a new option.

    Heads answer it at once, from its name and description. A fitted policy defers it, until one is
    fitted with evidence for it.
    """
    from decisiontool.report.pages import policies

    workspace = open_workspace(ctx, folder, log)
    result = workspace.add_option(name, description, since=since, question=question)
    print_result(result, policies.describe_option_add(result), as_json)


@app.command()
def rename(
    ctx: typer.Context,
    old: OptionArgument,
    new: Annotated[str, typer.Argument(help="Its new name.")],
    question: QuestionFlag = None,
    folder: WorkspaceFlag = None,
    log: LogFlag = None,
    as_json: JsonFlag = False,
) -> None:
    """Rename an option. Its history, weights and thresholds follow."""
    from decisiontool.report.pages import policies

    result = open_workspace(ctx, folder, log).rename_option(old, new, question=question)
    print_result(result, policies.describe_option_rename(result), as_json)


@app.command()
def merge(
    ctx: typer.Context,
    option: OptionArgument,
    into: Annotated[str, typer.Argument(help="The option that takes it over.")],
    question: QuestionFlag = None,
    folder: WorkspaceFlag = None,
    log: LogFlag = None,
    as_json: JsonFlag = False,
) -> None:
    """Fold an option into another, for good.

    Its history and its probability count for the other from then on.
    """
    from decisiontool.report.pages import policies

    result = open_workspace(ctx, folder, log).merge_option(option, into, question=question)
    print_result(result, policies.describe_option_merge(result), as_json)


@app.command()
def retire(
    ctx: typer.Context,
    option: OptionArgument,
    since: EffectiveSinceFlag = None,
    question: QuestionFlag = None,
    folder: WorkspaceFlag = None,
    log: LogFlag = None,
    as_json: JsonFlag = False,
) -> None:
    """Stop offering an option. `options add` brings it back."""
    from decisiontool.report.pages import policies

    result = open_workspace(ctx, folder, log).retire_option(option, since=since, question=question)
    print_result(result, policies.describe_option_retire(result), as_json)
