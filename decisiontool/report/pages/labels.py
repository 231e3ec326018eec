"""Pages about data sets: `data list` and `data prepare`.

Pages about labelled data: `data check` and `data audit`.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from decisiontool.errors import format_count
from decisiontool.report import formatting
from decisiontool.report.blocks import Column, PageBlock, Table, label
from decisiontool.report.formatting import format_share

if TYPE_CHECKING:
    from decisiontool.evaluation.label_audit import LabelAuditExport, LabelAuditResult
    from decisiontool.labels.leakage_checks import DataCheckResult
    from decisiontool.labels.mixture_builder import PrepareResult, SourceSummary
    from decisiontool.stats.proportions import Share


def describe_sources(sources: Sequence[SourceSummary]) -> Iterator[PageBlock]:
    rows = [[each.name, each.description, each.licence, _where(each)] for each in sources]
    yield Table("", [label("name"), label("what"), label("licence"), label("from")], rows)
    yield (
        "A source that is `by hand` must be put under DECISIONTOOL_DATA. --json has each one's "
        "address and credit."
    )


def _where(source: SourceSummary) -> str:
    return "here" if source.path else "Hub" if source.hub else "by hand" if source.url else "parts"


def describe_preparation(result: PrepareResult) -> Iterator[PageBlock]:
    rows = [
        [each.name, *(f"{count:,}" for count in each.records.values()), each.licence]
        for each in result.sources
    ]
    rows.append(["all", *(f"{count:,}" for count in result.records.values()), ""])
    counts = (Column(name, essential=True) for name in result.records)
    yield Table("Records", [label("source"), *counts, label("licence")], rows)
    excluded = [
        [each.name, reason, f"{count:,}"]
        for each in result.sources
        for reason, count in each.excluded.items()
    ]
    if excluded:
        yield Table(
            "Left out", [label("source"), label("why"), Column("records", True, True)], excluded
        )
    done = "Wrote" if result.created else "Nothing has changed in"
    yield f"{done} {result.path}. Its manifest has the SHA-256 {result.manifest_sha256}."


_GATE = {True: "passed", False: "FAILED", None: "too few to tell"}
_LONGEST_EXAMPLE = 60


def describe_data_check(result: DataCheckResult) -> Iterator[PageBlock]:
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


def _leaks(result: DataCheckResult) -> Table:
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
                *(
                    formatting.format_number(gate.accuracy),
                    formatting.format_number(gate.null),
                    _GATE[gate.passed],
                ),
            ]
            for gate in result.leaks
        ],
    )


def _verdict(result: DataCheckResult) -> str:
    said = [f"{result.data} {'passes' if result.passed else 'fails'}."]
    if result.dropped:
        said.append(f"That is after dropping {format_count(result.dropped, 'duplicate')}.")
    if result.repeats:
        said.append(f"Training has {format_count(result.repeats, 'repeat')} of its own texts.")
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


def format_audit_export(result: LabelAuditExport) -> str:
    return (
        f"Wrote {format_count(result.rows, 'question')} of {result.split} to {result.output}: "
        f"{result.uniform:,} drawn uniformly, and {result.shared_error:,} of the "
        f"{result.shared_errors:,} missed by {' and '.join(result.heads)}. Give each label a "
        "verdict: correct, ambiguous, wrong, or convention (right by a rule that the options don't "
        "state)."
    )


def describe_label_audits(results: Sequence[LabelAuditResult]) -> Iterator[PageBlock]:
    for result in results:
        samples = [sample for sample in result.samples if sample.judged]
        shares = [{**each.verdicts, "any problem": each.problem} for each in samples]
        yield Table(
            f"{result.file}: shares with 95% Wilson intervals",
            [
                label("verdict"),
                *(Column(f"{s.sample}, {s.judged:,}", essential=True) for s in samples),
            ],
            [[name, *(format_share(each[name]) for each in shares)] for name in shares[0]],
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
    cell = format_share(share)
    return f"{cell.text} {cell.detail}"
