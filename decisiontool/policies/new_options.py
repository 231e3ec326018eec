"""The options that a fitted policy may act on: those that it has evidence for."""

from collections import Counter, defaultdict

import numpy as np

from decisiontool.context import Context, begin_read, note
from decisiontool.errors import join_names
from decisiontool.labels.labelled_splits import LabelledSplit
from decisiontool.logs import settling
from decisiontool.logs.option_catalog import OptionCatalog
from decisiontool.routing.ground_truth import GradedCases
from decisiontool_store import logs, options
from decisiontool_store.names import YES_NO
from decisiontool_store.row_filters import Scope

MIN_CONFIRMATIONS = 20


def select_known_options(
    context: Context, log: logs.Log, judged: GradedCases, labelled: LabelledSplit | None
) -> dict[str, list[str]]:
    """By question, those that its rows offer and those as old as the log, less any that came late
    and is seldom confirmed.

    A question whose rows mostly bring their own options has no such list: all would be new.
    """
    offered: defaultdict[str, Counter[str]] = defaultdict(Counter)
    cases = judged.cases
    for menu, times in zip(
        cases.option_sets, np.bincount(cases.option_set_index).tolist(), strict=False
    ):
        keys = (menu.label,) if menu.label else menu.options
        if times and keys != YES_NO:
            offered[menu.question].update(dict.fromkeys(keys, times))
    with begin_read(context) as db:
        catalogue = OptionCatalog.load(db, log.log_id)
        scope = Scope(settled_before=settling.get_settled_before(log))
        confirmed = Counter(options.count_confirmations(db, log.log_id, scope))
    rows = labelled.rows if labelled else ()
    confirmed.update(
        (r.question, r.label or r.answer) for r in rows if not r.label or r.answer == "true"
    )

    def is_new(question: str, key: str) -> bool:
        own = catalogue.find_option(question, key)
        return bool(own and own.available_from) and confirmed[question, key] < MIN_CONFIRMATIONS

    known = {}
    for question, counts in offered.items():
        if 2 * sum(times == 1 for times in counts.values()) <= len(counts):
            old = (
                catalogue.find_option(question, key) for key in catalogue.list_option_ids(question)
            )
            keys = (*counts, *(o.option_id for o in old if o and o.usual and not o.available_from))
            known[question] = [key for key in dict.fromkeys(keys) if not is_new(question, key)]
            if new := [
                catalogue.get_name(question, key) for key in counts if is_new(question, key)
            ]:
                note(
                    context,
                    f"Deferring until confirmed {MIN_CONFIRMATIONS} times: {join_names(new)}.",
                )
    return known
