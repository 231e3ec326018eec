"""`decisiontool policy`"""

from typing import Annotated, Any

import typer

from decisiontool.cli.console import print_message, print_result
from decisiontool.cli.shared_flags import (
    EXIT_CHECK_FAILED,
    FlipRateFlag,
    JsonFlag,
    LogFlag,
    MapFlag,
    ProfileFlag,
    ReasonFlag,
    SinceFlag,
    UntilFlag,
    WhereFlag,
    WorkspaceFlag,
    open_workspace,
    parse_column_map,
    parse_row_filter,
    suggest_next,
)

app = typer.Typer(
    help="Say when a head may act alone.\n\nA POLICY is a number, a name, live or latest.",
    no_args_is_help=True,
)

PolicyNameFlag = Annotated[
    str | None,
    typer.Option("--name", metavar="NAME", help="Such as audit-period. Default: that of --from."),
]
FromPolicyFlag = Annotated[
    str | None,
    typer.Option(
        "--from",
        metavar="POLICY",
        help="The version whose other rules it keeps. Default: the newest of --name, or live.",
    ),
]
ActivateFlag = Annotated[bool, typer.Option("--activate", help="Make it live, and not a draft.")]
CostsFlag = Annotated[
    str | None,
    typer.Option(metavar="wrong=10,defer=1|FILE", help="Costs; a TOML file can hold a matrix."),
]
LastFlag = Annotated[int | None, typer.Option(metavar="N", help="Only the newest N decisions.")]
ChangesOutputFlag = Annotated[
    str | None, typer.Option("--output", "-o", metavar="FILE", help="Save each one that changes.")
]


@app.command()
def fit(
    ctx: typer.Context,
    head: Annotated[
        str | None,
        typer.Argument(help="Default: the newest run, or with --activate the live head."),
    ] = None,
    max_risk: Annotated[
        float | None,
        typer.Option(metavar="RATE", help="The most errors among the answers taken, such as 0.05."),
    ] = None,
    confidence: Annotated[float, typer.Option(help="How sure to be of --max-risk.")] = 0.9,
    costs: CostsFlag = None,
    conformal: Annotated[
        float | None,
        typer.Option(metavar="RATE", help="Act when a set that misses this often has one option."),
    ] = None,
    per_option: Annotated[
        bool, typer.Option("--per-option", help="A threshold, and a promise, for each option.")
    ] = False,
    exact: Annotated[
        bool, typer.Option("--exact", help="Use only rows that allow an exact guarantee.")
    ] = False,
    question: Annotated[
        str | None, typer.Option(metavar="NAME", help="Only this question.")
    ] = None,
    data: Annotated[
        str | None,
        typer.Option(metavar="FILE|DATASET", help="Labelled rows. Default: the log's outcomes."),
    ] = None,
    split: Annotated[
        str | None, typer.Option(metavar="NAME", help="A labelled split, such as unlogged.")
    ] = None,
    options: Annotated[
        str | None, typer.Option(metavar="K|all|a,b,c", help="What to offer for rows of --data.")
    ] = None,
    columns: MapFlag = None,
    flip_rate: FlipRateFlag = None,
    profile: ProfileFlag = None,
    name: PolicyNameFlag = None,
    from_policy: FromPolicyFlag = None,
    reason: ReasonFlag = "",
    activate: ActivateFlag = False,
    since: SinceFlag = None,
    until: UntilFlag = None,
    where: WhereFlag = None,
    folder: WorkspaceFlag = None,
    log: LogFlag = None,
    as_json: JsonFlag = False,
) -> None:
    """Find the threshold that automates the most within a limit on errors.

    Or, with --costs alone, the cheapest one. It never uses rows that trained the head, and says
    whether its guarantee is exact or estimated. If nothing qualifies, it exits with 3.
    """
    from decisiontool.report.pages import policies

    result = open_workspace(ctx, folder, log).fit_policy(
        head,
        max_risk=max_risk,
        confidence=confidence,
        costs=costs,
        conformal=conformal,
        per_option=per_option,
        exact=exact,
        question=question,
        data=data,
        split=split,
        options=options,
        columns=parse_column_map(columns),
        flip_rate=flip_rate,
        profile=profile,
        name=name,
        from_policy=from_policy,
        reason=reason,
        activate=activate,
        **parse_row_filter(since, until, where),
    )
    print_result(result, policies.describe_policy_fit(result), as_json)
    if result.policy is None:
        raise typer.Exit(EXIT_CHECK_FAILED)
    if result.head_is_live and not result.live:
        suggest_next(ctx, "policy", "activate", str(result.policy))
    elif not result.live:
        suggest_next(ctx, "select", result.head, "--promote", "--policy", str(result.policy))


@app.command("set")
def set_policy(
    ctx: typer.Context,
    file: Annotated[str | None, typer.Argument(help="A whole policy, as TOML.")] = None,
    threshold: Annotated[
        list[str] | None,
        typer.Option(metavar="T|OPTION=T", help="The least confidence to act at. May be repeated."),
    ] = None,
    min_margin: Annotated[
        float | None, typer.Option(help="The least lead of the top option over the next.")
    ] = None,
    max_entropy: Annotated[float | None, typer.Option(help="The most entropy, 0 to 1.")] = None,
    always_defer: Annotated[
        list[str] | None,
        typer.Option(metavar="OPTION", help="Never act on these. Replaces the earlier list."),
    ] = None,
    fallback: Annotated[
        str | None, typer.Option(metavar="NAME", help="Where deferred cases go. Default: review.")
    ] = None,
    defer_if: Annotated[
        list[str] | None,
        typer.Option(metavar="CONDITION", help="Such as 'emotion.anger>0.5'. Replaces the list."),
    ] = None,
    max_risk: Annotated[
        float | None, typer.Option(metavar="RATE", help="A promise for `policy check` to test.")
    ] = None,
    unset: Annotated[
        list[str] | None, typer.Option(metavar="KEY", help="Remove a key, such as min_margin.")
    ] = None,
    head: Annotated[
        str | None, typer.Option(metavar="NAME", help="Let only this head act under it.")
    ] = None,
    name: PolicyNameFlag = None,
    from_policy: FromPolicyFlag = None,
    reason: ReasonFlag = "",
    activate: ActivateFlag = False,
    folder: WorkspaceFlag = None,
    log: LogFlag = None,
    as_json: JsonFlag = False,
) -> None:
    """Make a new version, from a TOML file or by changing an earlier one."""
    from decisiontool.report.pages import policies
    from decisiontool.routing import rule_io

    plain: dict[str, Any] = {"min_margin": min_margin, "max_entropy": max_entropy}
    plain |= {"always_defer": always_defer or None, "fallback": fallback, "max_risk": max_risk}
    result = open_workspace(ctx, folder, log).set_policy(
        file,
        changes=rule_io.parse_rule_flags(plain, threshold or (), defer_if or (), unset or ()),
        name=name,
        from_policy=from_policy,
        head=head,
        reason=reason,
        activate=activate,
    )
    print_result(result, policies.describe_policy(result), as_json)
    if not result.live:
        suggest_next(ctx, "policy", "activate", str(result.policy))


@app.command()
def activate(
    ctx: typer.Context,
    policy: Annotated[str, typer.Argument(help="A name means its newest version.")],
    reason: ReasonFlag = "",
    folder: WorkspaceFlag = None,
    log: LogFlag = None,
    as_json: JsonFlag = False,
) -> None:
    """Make a policy live. A running `decide` follows at its next request."""
    from decisiontool.report.pages import policies

    result = open_workspace(ctx, folder, log).activate_policy(policy, reason=reason)
    print_result(result, policies.describe_policy(result), as_json)


@app.command("list")
def list_policies(
    ctx: typer.Context, folder: WorkspaceFlag = None, log: LogFlag = None, as_json: JsonFlag = False
) -> None:
    """List every version, and every switch of the live head or policy."""
    from decisiontool.report.pages import policies

    result = open_workspace(ctx, folder, log).list_policies()
    print_result(result, policies.describe_policies(result), as_json)


@app.command("show")
def show_policy(
    ctx: typer.Context,
    policy: Annotated[str | None, typer.Argument(help="Default: live.")] = None,
    folder: WorkspaceFlag = None,
    log: LogFlag = None,
    as_json: JsonFlag = False,
) -> None:
    """Print a policy as TOML, which `policy set` reads back."""
    from decisiontool.data import files

    result = open_workspace(ctx, folder, log).show_policy(policy)
    if as_json:
        return print_result(result, (), as_json)
    with files.write_atomically(files.STDIO_PATH) as stream:
        stream.write(result.toml.encode())
    return None


@app.command()
def diff(
    ctx: typer.Context,
    first: Annotated[str, typer.Argument(help="On its own, it is set against the live one.")],
    second: Annotated[str | None, typer.Argument()] = None,
    last: LastFlag = None,
    costs: CostsFlag = None,
    output: ChangesOutputFlag = None,
    folder: WorkspaceFlag = None,
    log: LogFlag = None,
    as_json: JsonFlag = False,
) -> None:
    """Compare two policies' rules, and their effect on the stored decisions."""
    from decisiontool.report.pages import policies

    workspace = open_workspace(ctx, folder, log)
    result = workspace.diff_policies(first, second, last=last, costs=costs, output=output)
    print_result(result, policies.describe_replay(result), as_json)


@app.command()
def replay(
    ctx: typer.Context,
    policy: Annotated[str | None, typer.Argument(help="Default: each decision's own.")] = None,
    last: LastFlag = None,
    costs: CostsFlag = None,
    output: ChangesOutputFlag = None,
    folder: WorkspaceFlag = None,
    log: LogFlag = None,
    as_json: JsonFlag = False,
) -> None:
    """Route the stored decisions again under a policy. No model is loaded.

    With none named, every route must come out as it was recorded, or it exits with 3.
    """
    from decisiontool.report.pages import policies

    workspace = open_workspace(ctx, folder, log)
    result = workspace.replay_policy(policy, last=last, costs=costs, output=output)
    print_result(result, policies.describe_replay(result), as_json)
    if policy is None and result.changed:
        print_message("Some routes don't follow from their own policy.", "Failed: ", "bold red")
        suggest_next(ctx, "audit", "verify")
        raise typer.Exit(EXIT_CHECK_FAILED)


@app.command()
def check(
    ctx: typer.Context,
    max_risk: Annotated[
        float | None, typer.Option(metavar="RATE", help="Default: the policy's own promise.")
    ] = None,
    confidence: Annotated[
        float, typer.Option(help="The chance of no false alarm, over all checks together.")
    ] = 0.95,
    days: Annotated[float, typer.Option(help="How long evidence stays recent.")] = 7.0,
    sampled: Annotated[
        bool,
        typer.Option("--sampled", help="Outcomes are a random sample, so leave out pending ones."),
    ] = False,
    flip_rate: Annotated[
        str | None,
        typer.Option(metavar="F", help="The share of outcomes logged wrongly. Default: the fit's."),
    ] = None,
    folder: WorkspaceFlag = None,
    log: LogFlag = None,
    as_json: JsonFlag = False,
) -> None:
    """Exit with 3 if recent outcomes break the live policy's promise.

    The test stays valid however often it is run.
    """
    from decisiontool.report.pages import policies

    result = open_workspace(ctx, folder, log).check_policy(
        max_risk=max_risk, confidence=confidence, days=days, sampled=sampled, flip_rate=flip_rate
    )
    print_result(result, policies.describe_policy_check(result), as_json)
    if not result.passed:
        raise typer.Exit(EXIT_CHECK_FAILED)
