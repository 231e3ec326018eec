"""Pages about labelled data: `data list`, `data prepare`, `data check` and `data audit`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from decisiontool.errors import format_count
from decisiontool.report import formatting as fmt
from decisiontool.report.blocks import Column, PageBlock, Table, label

if TYPE_CHECKING:
    from decisiontool.evaluation.label_audit import LabelAuditExport, LabelAuditResult
    from decisiontool.labels.leakage_checks import DataCheckResult
    from decisiontool.labels.mixture_builder import PrepareResult, SourceSummary

_GATE = {True: "passed", False: "FAILED", None: "too few to tell"}
_MAX_EXAMPLE_LENGTH = 60


def describe_sources(sources: Sequence[SourceSummary]) -> Iterator[PageBlock]:
    rows = [[s.name, s.description, s.licence, _format_origin(s)] for s in sources]
    yield Table("", Column.texts("name", "what", "licence", "from"), rows)
    yield (
        "Download a `by hand` source yourself, and put it under DECISIONTOOL_DATA. --json has "
        "each source's address and credit."
    )


def _format_origin(source: SourceSummary) -> str:
    return "here" if source.path else "Hub" if source.hub else "by hand" if source.url else "parts"


def describe_preparation(result: PrepareResult) -> Iterator[PageBlock]:
    rows = [[s.name, *fmt.format_counts(*s.records.values()), s.licence] for s in result.sources]
    rows.append(["all", *fmt.format_counts(*result.records.values()), ""])
    yield Table(
        "Records", [label("source"), *Column.numbers(*result.records), label("licence")], rows
    )
    excluded = [
        [source.name, reason, f"{count:,}"]
        for source in result.sources
        for reason, count in source.excluded.items()
    ]
    if excluded:
        yield Table("Left out", Column.texts("source", "why") + Column.numbers("records"), excluded)
    done = "Wrote" if result.created else "Nothing has changed in"
    yield f"{done} {result.path}. Its manifest has the SHA-256 {result.manifest_sha256}."


def describe_data_check(result: DataCheckResult) -> Iterator[PageBlock]:
    if result.duplicates:
        rows = []
        for gate in result.duplicates:
            counts = fmt.format_counts(gate.records, gate.shared)
            example = next(iter(gate.examples), "").strip()[:_MAX_EXAMPLE_LENGTH]
            rows.append([gate.split, *counts, _GATE[gate.passed], example])
        columns = [label("split"), Column("records"), *Column.numbers("shared"), label("gate")]
        columns.append(Column("such as", numeric=False))
        yield Table(
            f"Duplicates: held-out texts of {result.data} that are in training", columns, rows
        )
    else:
        yield f"{result.data} has no held-out split, so there are no duplicates to look for."
    if result.leaks:
        yield _tabulate_leaks(result)
    yield " ".join(_list_findings(result))


def _tabulate_leaks(result: DataCheckResult) -> Table:
    rows = []
    for gate in result.leaks:
        accuracies = map(fmt.format_number, (gate.accuracy, gate.null))
        rows.append([gate.split, gate.kind, f"{gate.n:,}", *accuracies, _GATE[gate.passed]])
    columns = [*Column.texts("split", "type"), Column("probed")]
    columns += [*Column.numbers("accuracy", "shuffled"), label("gate")]
    title = (
        f"Leaks: accuracy without the state, allowed to beat shuffled targets by {result.margin:g}"
    )
    return Table(title, columns, rows)


def _list_findings(result: DataCheckResult) -> Iterator[str]:
    yield f"{result.data} {'passes' if result.passed else 'fails'}."
    if result.dropped:
        yield f"That is after dropping {format_count(result.dropped, 'duplicate')}."
    if result.repeats:
        yield f"The training split has {format_count(result.repeats, 'repeat')} of its own texts."
    if result.leaks and not all(gate.passed for gate in result.duplicates):
        yield (
            "`log simulate` and `train --labels` drop shared texts from training automatically. "
            "`data check --drop-duplicates` checks the rows that they keep."
        )
    if False in (gate.passed for gate in result.leaks):
        yield (
            "The options' order, their wording or the question gives answers away, so a head could "
            "score well without reading the state."
        )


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
        shares = [{**sample.verdicts, "any problem": sample.problem} for sample in samples]
        yield Table(
            f"{result.file}: shares with 95% Wilson intervals",
            [label("verdict"), *Column.numbers(*(f"{s.sample}, {s.judged:,}" for s in samples))],
            [[name, *(fmt.format_estimate(share[name]) for share in shares)] for name in shares[0]],
        )
        if not result.ceiling.of:
            yield "The accuracy ceiling needs verdicts on the uniform sample, which has none."
        else:
            yield (
                f"Wrong labels put the accuracy ceiling at {fmt.format_estimate(result.ceiling)}. "
                "For a head that can't learn the conventions either, the ceiling is "
                f"{fmt.format_estimate(result.ceiling_without_conventions)}."
            )
