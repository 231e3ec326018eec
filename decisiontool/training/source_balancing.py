"""A mixture's sources count alike in training and in selection, whatever their sizes."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from decisiontool.data.datasets import sampling
from decisiontool.data.examples import Example
from decisiontool.logs import training_rows
from decisiontool.logs.option_catalog import GroupedRows
from decisiontool_store.gold import GoldLabel

if TYPE_CHECKING:
    from decisiontool.learning.rows import Rows


def group_by_source(examples: Sequence[Example]) -> list[list[Example]]:
    """Each language of a source is a source of its own."""
    found: defaultdict[tuple[str, str], list[Example]] = defaultdict(list)
    for example in examples:
        found[example.source, example.language].append(example)
    return list(found.values())


def cap_per_source(examples: Sequence[Example], most: int) -> list[Example]:
    """Each source's first records, up to `most` questions."""
    counts: Counter[tuple[str, str]] = Counter()
    kept = []
    for record in sampling.group_by_record(examples):
        if counts[source := (record[0].source, record[0].language)] < most:
            counts[source] += len({example.question for example in record})
            kept += record
    return kept


def sample_per_source(examples: Sequence[Example], most: int) -> list[Example]:
    """At most about `most` records, as many from each source."""
    sources = group_by_source(examples)
    return [
        example
        for own in sources
        for example in sampling.sample_records(own, -(-most // len(sources)))
    ]


def build_balanced_rows(grouped: GroupedRows[GoldLabel], *, taught: bool = False) -> "Rows":
    """Training draws each source equally often. Held-out rows are weighted to the same end."""
    import torch

    rows = training_rows.build_labelled_rows(grouped, gold=taught)
    firsts = (grouped.rows[start] for start in rows.layout.starts)
    names = [f"{row.source} {row.language}" for row in firsts]
    _, strata, sizes = np.unique(names, return_inverse=True, return_counts=True)
    if len(sizes) == 1:
        return rows
    by_record = 1 / rows.layout.counts / (1 if taught else sizes[strata])
    weight = torch.from_numpy(np.repeat(by_record, rows.layout.counts))
    known = replace(rows.feedback, weight=(weight / weight.mean()).float())
    return replace(rows, feedback=known, strata=strata if taught else None)
