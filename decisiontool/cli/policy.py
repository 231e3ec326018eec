"""The `policy` commands, which fit, edit, activate and monitor routing policies."""

from typing import Annotated, ClassVar

import typer

from decisiontool.cli import flags
from decisiontool.cli.command import EXIT_CHECK_FAILED, Invocation, command, make_group
from decisiontool.cli.console import print_message, write_stdout
from decisiontool.cli.flags import OUTPUT, Keywords, Text, Texts, argument, flag
from decisiontool.cli.help_layout import HeadedGroup
from decisiontool.report import pages


class _PolicyGroup(HeadedGroup):
    headings: ClassVar = {
        "Everyday": ("fit", "set", "activate", "list", "show"),
        "Maintenance": ("check", "diff", "replay"),
    }


app = make_group(
    "Set when a head may act alone.\n\nA POLICY is a version number, a name, live or latest.",
    _PolicyGroup,
)

CostsFlag = Annotated[
    Text,
    flag(
        "Set what errors and deferrals cost. A TOML file can hold a matrix.",
        "wrong=10,defer=1|FILE",
    ),
]


def _parse_new_version(
    activate: Annotated[
        bool, flag("Make the policy live instead of a draft.", "--activate")
    ] = False,
    name: Annotated[
        Text, flag("Name the policy. Default: the name of --from.", "--name", "NAME")
    ] = None,
    from_policy: Annotated[
        Text,
        flag(
            "Keep this version's other rules. Default: the newest version of --name, or live.",
            "--from",
            "POLICY",
        ),
    ] = None,
    reason: flags.ReasonFlag = "",
) -> Keywords:
    return {"activate": activate, "name": name, "from_policy": from_policy, "reason": reason}


def _parse_replay(
    last: Annotated[int | None, flag("Use only the newest N decisions.", "N")] = None,
    costs: CostsFlag = None,
    output: Annotated[Text, flag("Save each decision whose route changes.", *OUTPUT)] = None,
) -> Keywords:
    return {"last": last, "costs": costs, "output": output}


NewVersion = Annotated[Keywords, flags.FlagGroup(_parse_new_version, "New version")]
ReplayFlags = Annotated[Keywords, flags.FlagGroup(_parse_replay)]


@command(app)
def fit(
    cli: Invocation,
    rows: flags.RowFilter,
    columns: flags.ColumnMap,
    version: NewVersion,
    promise: flags.LlmPromise,
    head: Annotated[
        Text, argument("The head to fit for. Default: the newest run, or live with --activate.")
    ] = None,
    max_risk: Annotated[
        float | None, flag("Allow this error rate among automated answers, such as 0.05.", "RATE")
    ] = None,
    confidence: Annotated[float, flag("Guarantee the limits with this confidence.")] = 0.9,
    min_recall: Annotated[
        Texts,
        flag("Answer or defer this share of an option's cases. May be repeated.", "OPTION=R"),
    ] = None,
    costs: CostsFlag = None,
    per_option: Annotated[
        bool, flag("Fit a threshold and a guarantee for each option.", "--per-option")
    ] = False,
    data: Annotated[
        Text, flag("Fit on these labelled rows. Default: the log's outcomes.", "FILE|DATASET")
    ] = None,
    *,
    max_spend: Annotated[
        float | None, flag("Choose among priced options, at most at this mean price.", "PRICE")
    ] = None,
    prices: Annotated[Text, flag("Give each option's price.", "a=1,b=5|FILE")] = None,
    conformal: Annotated[
        float | None,
        flag("Act when a conformal set with this miss rate holds exactly one option.", "RATE"),
    ] = None,
    exact: Annotated[bool, flag("Use only rows that allow an exact guarantee.", "--exact")] = False,
    question: Annotated[Text, flag("Fit only this question.", "NAME")] = None,
    split: Annotated[Text, flag("Fit on this labelled split, such as unlogged.", "NAME")] = None,
    options: flags.DataOptionsFlag = None,
    flip_rate: flags.FlipRateFlag = None,
    profile: flags.ProfileFlag = None,
) -> None:
    """Find the threshold that automates the most within a limit on errors.

    With --costs alone, find the cheapest threshold instead. The fit never uses rows that trained
    the head, and it says whether its guarantee is exact or estimated. If no threshold qualifies,
    the command exits with 3.
    """
    from decisiontool.policies.fit_targets import parse_recall_flags

    result = cli.workspace.fit_policy(
        head,
        max_risk=max_risk,
        confidence=confidence,
        costs=costs,
        conformal=conformal,
        max_spend=max_spend,
        prices=prices,
        min_recall=parse_recall_flags(min_recall or ()),
        per_option=per_option,
        exact=exact,
        question=question,
        data=data,
        split=split,
        options=options,
        columns=columns,
        flip_rate=flip_rate,
        profile=profile,
        **promise,
        **version,
        **rows,
    )
    cli.show(result, pages.policies.describe_policy_fit(result), result.policy is not None)
    if result.head_is_live and not result.live:
        cli.suggest("policy", "activate", str(result.policy))
    elif not result.live:
        cli.suggest("select", result.head, "--promote", "--policy", str(result.policy))


@command(app, "set")
def set_policy(
    cli: Invocation,
    version: NewVersion,
    file: Annotated[Text, argument("A TOML file that holds a whole policy.")] = None,
    threshold: Annotated[
        Texts, flag("Act only at this confidence or above. May be repeated.", "T|OPTION=T")
    ] = None,
    always_defer: Annotated[
        Texts, flag("Never act on these options. Replaces the earlier list.", "OPTION")
    ] = None,
    fallback: Annotated[Text, flag("Send deferred cases here. Default: review.", "NAME")] = None,
    max_risk: Annotated[
        float | None, flag("Set the error limit that `policy check` tests.", "RATE")
    ] = None,
    unset: Annotated[Texts, flag("Remove a key, such as min_margin.", "KEY")] = None,
    *,
    min_margin: Annotated[
        float | None, flag("Act only if the top option leads the next by this much.")
    ] = None,
    max_entropy: Annotated[
        float | None, flag("Act only up to this entropy, which runs from 0 to 1.")
    ] = None,
    min_familiarity: Annotated[
        float | None, flag("Defer inputs that are less familiar than this, from 0 to 1.")
    ] = None,
    defer_if: Annotated[
        Texts,
        flag(
            "Defer on a condition such as 'emotion.anger>0.5'. Replaces the earlier list.",
            "CONDITION",
        ),
    ] = None,
    head: Annotated[Text, flag("Let only this head act under the policy.", "NAME")] = None,
) -> None:
    """Make a new version, from a TOML file or by changing an earlier version."""
    from decisiontool.routing import rule_io

    values: Keywords = {"min_margin": min_margin, "max_entropy": max_entropy}
    values["min_familiarity"] = min_familiarity
    values |= {"always_defer": always_defer or None, "fallback": fallback, "max_risk": max_risk}
    changes = rule_io.parse_rule_flags(values, threshold or (), defer_if or (), unset or ())
    result = cli.workspace.set_policy(file, changes=changes, head=head, **version)
    cli.show(result, pages.policies.describe_policy(result))
    if not result.live:
        cli.suggest("policy", "activate", str(result.policy))


@command(app)
def activate(
    cli: Invocation,
    policy: Annotated[str, argument("The policy. A name means its newest version.")],
    reason: flags.ReasonFlag = "",
) -> None:
    """Make a policy live. A running `decide` uses it from its next request on."""
    result = cli.workspace.activate_policy(policy, reason=reason)
    cli.show(result, pages.policies.describe_policy(result))


@command(app, "list")
def list_policies(cli: Invocation) -> None:
    """List every version, and every switch of the live head or policy."""
    result = cli.workspace.list_policies()
    cli.show(result, pages.policies.describe_policies(result))


@command(app)
def show(
    cli: Invocation, policy: Annotated[Text, argument("The policy to print. Default: live.")] = None
) -> None:
    """Print a policy as TOML, which `policy set` can read back."""
    result = cli.workspace.show_policy(policy)
    if cli.as_json:
        cli.show(result)
    else:
        write_stdout(pages.policies.format_policy_file(result, cli.verbose))


@command(app)
def diff(
    cli: Invocation,
    replay_flags: ReplayFlags,
    first: Annotated[str, argument("A policy. Given alone, it is compared with the live one.")],
    second: Annotated[Text, argument("The policy to compare it with.")] = None,
) -> None:
    """Compare two policies' rules, and their effect on the stored decisions."""
    result = cli.workspace.diff_policies(first, second, **replay_flags)
    cli.show(result, pages.policies.describe_replay(result))


@command(app)
def replay(
    cli: Invocation,
    replay_flags: ReplayFlags,
    policy: Annotated[Text, argument("The policy to apply. Default: each decision's own.")] = None,
) -> None:
    """Route the stored decisions again under a policy, without loading a model.

    If no policy is named, every route must match its record, or the command exits with 3.
    """
    result = cli.workspace.replay_policy(policy, **replay_flags)
    cli.show(result, pages.policies.describe_replay(result))
    if policy is None and result.changed:
        print_message("Some routes don't follow from their own policy.", "Failed: ", "bold red")
        cli.suggest("audit", "verify")
        raise typer.Exit(EXIT_CHECK_FAILED)


@command(app)
def check(
    cli: Invocation,
    max_risk: Annotated[
        float | None, flag("Test this error rate. Default: each policy's own limit.", "RATE")
    ] = None,
    confidence: Annotated[
        float, flag("Avoid a false alarm with this probability, over all checks together.")
    ] = 0.95,
    days: Annotated[float, flag("Require enough outcomes from this many days to pass.")] = 7.0,
    sampled: Annotated[
        bool, flag("Treat outcomes as a random sample, and ignore pending rows.", "--sampled")
    ] = False,
    flip_rate: Annotated[
        Text, flag("Allow for this share of wrongly logged outcomes. Default: as in the fit.", "F")
    ] = None,
) -> None:
    """Exit with 3 if automated answers have broken their error limit.

    The test covers every policy version and head, and stays valid however often you run it. An
    alarm lasts until a policy that was fitted on later rows goes live. With too few outcomes, the
    result is "untested" and the exit code is 0.
    """
    result = cli.workspace.check_policy(
        max_risk=max_risk, confidence=confidence, days=days, sampled=sampled, flip_rate=flip_rate
    )
    cli.show(result, pages.monitoring.describe_policy_check(result))
    if result.next_command:
        cli.suggest(*result.next_command.split()[1:])
    if result.passed is False:
        raise typer.Exit(EXIT_CHECK_FAILED)
