"""The `options` commands, which list and change the options that a log offers."""

from typing import Annotated

from decisiontool.cli.command import Invocation, command, make_group
from decisiontool.cli.flags import Text, argument, flag
from decisiontool.report import pages

app = make_group("List, add, rename, merge and retire options.")

OptionArgument = Annotated[str, argument("The option's current or former name.")]
QuestionFlag = Annotated[Text, flag("Use this question, if the log has several.", "NAME")]
SinceFlag = Annotated[
    Text, flag("Backdate the change, so that it applies to imported rows.", "DATE|AGE")
]


@command(app, "list")
def list_options(cli: Invocation, question: QuestionFlag = None) -> None:
    """List the log's options, past and present."""
    options = cli.workspace.list_options(question=question)
    cli.show({"options": options}, pages.options.describe_options(options))


@command(app)
def add(
    cli: Invocation,
    name: Annotated[str, argument("A new name, or an existing option to describe or restore.")],
    description: Annotated[
        Text, flag("Say which cases belong to the option. Heads read this text.", "TEXT")
    ] = None,
    since: SinceFlag = None,
    question: QuestionFlag = None,
) -> None:
    """Offer a new option.

    Heads can pick the option at once, from its name and description. A fitted policy defers the
    option until you fit a new policy on rows that include it.
    """
    result = cli.workspace.add_option(name, description, since=since, question=question)
    cli.show(result, pages.options.describe_addition(result))


@command(app)
def rename(
    cli: Invocation,
    old: OptionArgument,
    new: Annotated[str, argument("The option's new name.")],
    question: QuestionFlag = None,
) -> None:
    """Rename an option, keeping its history, weights and thresholds."""
    result = cli.workspace.rename_option(old, new, question=question)
    cli.show(result, pages.options.describe_rename(result))


@command(app)
def merge(
    cli: Invocation,
    option: OptionArgument,
    into: Annotated[str, argument("The option to merge it into.")],
    question: QuestionFlag = None,
) -> None:
    """Merge one option into another, permanently.

    From then on, the first option's history and probability count towards the second.
    """
    result = cli.workspace.merge_option(option, into, question=question)
    cli.show(result, pages.options.describe_merge(result))


@command(app)
def retire(
    cli: Invocation, option: OptionArgument, since: SinceFlag = None, question: QuestionFlag = None
) -> None:
    """Stop offering an option. `options add` brings it back."""
    result = cli.workspace.retire_option(option, since=since, question=question)
    cli.show(result, pages.options.describe_retirement(result))
