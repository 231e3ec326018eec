"""Words and pages about flipped outcomes."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Protocol

from decisiontool.errors import counted
from decisiontool.report import figures
from decisiontool.report.blocks import Block, Column, Table, label, with_interval
from decisiontool.schema.records import as_text

if TYPE_CHECKING:
    from decisiontool.stats.noise import Noise
    from decisiontool.workflows.suspect_picks import SuspectPicks
    from decisiontool.workflows.suspects import Suspects

_HARDLY_BOUNDED = 0.1
_LONGEST_STATE = 100


class _Rated(Protocol):
    @property
    def false_right(self) -> float: ...
    @property
    def false_wrong(self) -> float: ...


class _Estimated(_Rated, Protocol):
    @property
    def noise(self) -> Noise | None: ...


def rates(result: _Rated) -> str:
    return (
        f"{result.false_right:.1%} of wrong actions being logged as right, and "
        f"{result.false_wrong:.1%} of right ones as wrong"
    )


def flips(result: _Estimated) -> Iterator[Block]:
    found, allowed = result.noise, result.false_right or result.false_wrong
    if found is None:
        if allowed:
            yield f"This allows for {rates(result)}, as given."
    elif found.detected and allowed:
        named = {
            "wrong, logged as right": found.false_right,
            "right, logged as wrong": found.false_wrong,
        }
        yield Table(
            f"Flip rates, estimated from {counted(found.n, 'outcome')} and allowed for",
            [
                label("action"),
                *with_interval("rate"),
            ],
            [[name, figures.number(e.value), figures.interval(e)] for name, e in named.items()],
        )
    elif not found.detected:
        highs = (found.false_right.high or 0, found.false_wrong.high or 0)
        text = "No flipped outcomes were found"
        if max(highs) > _HARDLY_BOUNDED:
            yield (
                f"{text}, but this log can't tell them from a head's own errors. "
                "If you know their rate, give --flip-rate."
            )
        else:
            yield (
                f"{text}: at most {highs[0]:.1%} of wrong actions are logged as right, and "
                f"{highs[1]:.1%} of right ones as wrong."
            )


def suspects(result: Suspects | SuspectPicks) -> Iterator[Block]:
    from decisiontool.workflows.suspect_picks import SuspectPicks

    return _picks(result) if isinstance(result, SuspectPicks) else _outcomes(result)


def _picks(result: SuspectPicks) -> Iterator[Block]:
    outcomes = {True: "right", False: "wrong", None: "pending"}
    yield Table(
        f"Of {counted(result.n, 'logged pick')}, those that {result.head} doubts most",
        [
            label("id"),
            Column("chance wrong", essential=True),
            *map(label, ("pick", "alternative")),
            Column("logged", numeric=False),
            label("state"),
        ],
        [
            [
                each.id,
                "n/a" if each.chance_wrong is None else figures.number(each.chance_wrong),
                f"{each.label}: {each.action}" if each.label else each.action,
                each.answer,
                outcomes[each.outcome],
                _shortened(as_text(each.state)),
            ]
            for each in result.suspects
        ],
    )


def _outcomes(result: Suspects) -> Iterator[Block]:
    flipped = bool(result.false_right or result.false_wrong)
    yield Table(
        f"Of {counted(result.n, 'outcome')}, those that {result.head} finds least believable",
        [
            label("id"),
            Column("flipped" if flipped else "surprise", essential=True),
            *map(label, ("action", "logged")),
            Column("head's answer", numeric=False),
            label("state"),
        ],
        [
            [
                each.id,
                figures.number(each.chance_flipped if flipped else each.surprise),
                f"{each.label}: {each.action}" if each.label else each.action,
                "right" if each.outcome else "wrong",
                each.answer,
                _shortened(as_text(each.state)),
            ]
            for each in result.suspects
        ],
    )
    yield from flips(result)
    if not flipped:
        yield "So these are likelier to be the head's mistakes than the log's."


def _shortened(text: str) -> str:
    line = " ".join(text.split())
    return line if len(line) <= _LONGEST_STATE else line[: _LONGEST_STATE - 1] + "\u2026"
