"""Gives a mixture's sources equal weight in training and selection, whatever their sizes."""

import math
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
    """Group examples by source. Each language of a source counts as a separate source."""
    sources: defaultdict[tuple[str, str], list[Example]] = defaultdict(list)
    for example in examples:
        sources[example.source, example.language].append(example)
    return list(sources.values())


def cap_per_source(examples: Sequence[Example], limit: int) -> list[Example]:
    """Keep each source's first records, until the source has `limit` questions."""
    counts: Counter[tuple[str, str]] = Counter()
    capped = []
    for record in sampling.group_by_record(examples):
        if counts[source := (record[0].source, record[0].language)] < limit:
            counts[source] += len({example.question for example in record})
            capped += record
    return capped


def sample_per_source(examples: Sequence[Example], limit: int) -> list[Example]:
    """Sample up to about `limit` records, with an equal share for each source."""
    sources = group_by_source(examples)
    samples = (sampling.sample_records(rows, math.ceil(limit / len(sources))) for rows in sources)
    return [example for sample in samples for example in sample]


def build_balanced_rows(grouped: GroupedRows[GoldLabel], *, for_training: bool = False) -> "Rows":
    """Build rows in which each source counts equally.

    Training rows get strata, so that batches draw each source equally often. Held-out rows get
    weights instead.
    """
    import torch

    rows = training_rows.build_labelled_rows(grouped, gold=for_training)
    firsts = (grouped.rows[start] for start in rows.layout.starts)
    names = [f"{row.source} {row.language}" for row in firsts]
    _, strata, sizes = np.unique(names, return_inverse=True, return_counts=True)
    if len(sizes) == 1:
        return rows
    by_record = 1 / rows.layout.counts / (1 if for_training else sizes[strata])
    weight = torch.from_numpy(np.repeat(by_record, rows.layout.counts))
    feedback = replace(rows.feedback, weight=(weight / weight.mean()).float())
    return replace(rows, feedback=feedback, strata=strata if for_training else None)
