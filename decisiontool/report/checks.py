"""Pages about labelled data: `data check` and `data audit`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from decisiontool.errors import counted
from decisiontool.report import figures
from decisiontool.report.blocks import Block, Column, Table, label
from decisiontool.report.figures import share_cell

if TYPE_CHECKING:
    from decisiontool.stats.proportions import Share
    from decisiontool.workflows.gates import Checked
    from decisiontool.workflows.label_audit import Audited, AuditExported

_GATE = {True: "passed", False: "FAILED", None: "too few to tell"}
_LONGEST_EXAMPLE = 60


def checked(result: Checked) -> Iterator[Block]:
    if result.duplicates:
        yield Table(
            f"Duplicates: texts of {result.data} that training has too",
            [
                label("split"),
                Column("records"),
                Column("shared", essential=True),
                label("gate"),
                Column("such as", numeric=False),
            ],
            [
                [
                    *(gate.split, f"{gate.records:,}", f"{gate.shared:,}", _GATE[gate.passed]),
                    next(iter(gate.examples), "").strip()[:_LONGEST_EXAMPLE],
                ]
                for gate in result.duplicates
            ],
        )
    else:
        yield f"{result.data} has no held-out split, so there is none for training to overlap."
    if result.leaks:
        yield _leaks(result)
    yield _verdict(result)


def _leaks(result: Checked) -> Table:
    return Table(
        f"Leaks: accuracy with no state, which may beat shuffled targets by {result.margin:g}",
        [
            *map(label, ("split", "type")),
            Column("probed"),
            *(Column(name, essential=True) for name in ("accuracy", "shuffled")),
            label("gate"),
        ],
        [
            [
                *(gate.split, gate.kind, f"{gate.n:,}"),
                *(figures.number(gate.accuracy), figures.number(gate.null), _GATE[gate.passed]),
            ]
            for gate in result.leaks
        ],
    )


def _verdict(result: Checked) -> str:
    said = [f"{result.data} {'passes' if result.passed else 'fails'}."]
    if result.dropped:
        said.append(f"That is after dropping {counted(result.dropped, 'duplicate')}.")
    if result.repeats:
        said.append(f"Training has {counted(result.repeats, 'repeat')} of its own texts.")
    if result.leaks and not all(gate.passed for gate in result.duplicates):
        said.append(
            "`log simulate` and `train --labels` drop shared texts from training by themselves; "
            "`data check --drop-duplicates` checks what they keep."
        )
    if False in (gate.passed for gate in result.leaks):
        said.append(
            "The options' order, their wording or the question gives answers away, so a head could "
            "score well without reading the state."
        )
    return " ".join(said)


def audit_exported(result: AuditExported) -> str:
    return (
        f"Wrote {counted(result.rows, 'question')} of {result.split} to {result.output}: "
        f"{result.uniform:,} drawn uniformly, and {result.shared_error:,} of the "
        f"{result.shared_errors:,} missed by {' and '.join(result.heads)}. Give each label a "
        "verdict: correct, ambiguous, wrong, or convention (right by a rule that the options don't "
        "state)."
    )


def audits(results: Sequence[Audited]) -> Iterator[Block]:
    for result in results:
        samples = [sample for sample in result.samples if sample.judged]
        shares = [{**each.verdicts, "any problem": each.problem} for each in samples]
        yield Table(
            f"{result.file}: shares with 95% Wilson intervals",
            [
                label("verdict"),
                *(Column(f"{s.sample}, {s.judged:,}", essential=True) for s in samples),
            ],
            [[name, *(share_cell(each[name]) for each in shares)] for name in shares[0]],
        )
        if not result.ceiling.of:
            yield "Only a uniform sample gives a ceiling, and none of its rows has a verdict."
        else:
            yield (
                f"Wrong labels put the accuracy ceiling at {_spelt(result.ceiling)}. For a head "
                "that can't learn the conventions either, it is "
                f"{_spelt(result.ceiling_without_conventions)}."
            )


def _spelt(share: Share) -> str:
    cell = share_cell(share)
    return f"{cell.text} {cell.detail}"
