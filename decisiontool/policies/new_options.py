"""Chooses the options that a fitted policy has enough evidence to act on."""

from collections import Counter, defaultdict

import numpy as np

from decisiontool.context import Context
from decisiontool.errors import join_names
from decisiontool.labels.labelled_splits import LabelledSplit
from decisiontool.logs import settling
from decisiontool.logs.option_catalog import OptionCatalog
from decisiontool.routing.ground_truth import GradedCases
from decisiontool_runtime.names import YES_NO
from decisiontool_store import logs, options
from decisiontool_store.row_filters import Scope
from decisiontool_store.sql import Db

MIN_CONFIRMATIONS = 20


def count_confirmations(db: Db, log: logs.Log) -> Counter[tuple[str, str]]:
    """Count the settled rows that confirm each option, by question and option id."""
    scope = Scope(settled_before=settling.get_settled_before(log))
    return Counter(options.count_confirmations(db, log.log_id, scope))


def select_known_options(
    context: Context,
    catalog: OptionCatalog,
    in_log: Counter[tuple[str, str]],
    graded: GradedCases,
    labelled: LabelledSplit | None,
) -> dict[str, list[str]]:
    """Return the ids of the options that the policy may act on, by question.

    These are the options that the rows offer or that the log has always had, except those that were
    added later and have few confirmations. A question whose options mostly occur only once gets no
    list, because every later option would be deferred as new.
    """
    offered: defaultdict[str, Counter[str]] = defaultdict(Counter)
    cases = graded.cases
    uses = np.bincount(cases.option_set_index).tolist()
    for option_set, times in zip(cases.option_sets, uses, strict=False):
        keys = (option_set.label,) if option_set.label else option_set.options
        if times and keys != YES_NO:
            offered[option_set.question].update(dict.fromkeys(keys, times))
    rows = labelled.rows if labelled else ()
    confirmed = in_log + Counter(
        (r.question, r.label or r.answer) for r in rows if not r.label or r.answer == "true"
    )

    def is_new(question: str, key: str) -> bool:
        option = catalog.find_option(question, key)
        return (
            bool(option and option.available_from) and confirmed[question, key] < MIN_CONFIRMATIONS
        )

    known = {}
    for question, counts in offered.items():
        if 2 * sum(times == 1 for times in counts.values()) > len(counts):
            continue
        stored = (catalog.find_option(question, k) for k in catalog.list_option_ids(question))
        keys = (*counts, *(o.option_id for o in stored if o and o.usual and not o.available_from))
        known[question] = [key for key in dict.fromkeys(keys) if not is_new(question, key)]
        if new := [catalog.get_name(question, key) for key in counts if is_new(question, key)]:
            until = f"until they are confirmed {MIN_CONFIRMATIONS} times"
            context.note(f"New options are deferred {until}: {join_names(new)}.")
    return known
