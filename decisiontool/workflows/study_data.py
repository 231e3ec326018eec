"""A study's data sets: posed once, and checked before anything is trained on them."""

from dataclasses import replace
from functools import cached_property

from decisiontool.data import posing
from decisiontool.errors import InputError, unknown
from decisiontool.schema.records import Content
from decisiontool.schema.structured import inline_fields, readable_state
from decisiontool.studies import OF_LABELS, START, Study
from decisiontool.workflows import gates, labels, simulate
from decisiontool.workflows.catalogue import gold_rows
from decisiontool.workflows.context import Context
from decisiontool.workflows.layout import Layout
from decisiontool.workflows.splits import Labelled
from decisiontool_store.gold import LOGGED, Gold


class StudyData:
    def __init__(self, context: Context, study: Study) -> None:
        self._context, self._study = context, study
        needs = Layout(study).needs()
        self._used = list(dict.fromkeys((s, arm.draw) for arm in needs for _, s in needs[arm]))
        sizes = [arm.n for arm in needs if arm.learner != START]
        most = max(filter(None, sizes), default=None)
        self.log_size = study.interactions or (None if None in sizes else most)
        taught = self.of_log(0)[LOGGED] if study.data else self.of_labels[OF_LABELS + "train"]
        if most and most > (size := len(posing.records_of(taught.rows))):
            raise InputError(f"The study has n = {most:,}, but its data has {size:,} records.")

    @property
    def name(self) -> str:
        return labels.dataset(self._context, self._study.data or "").name

    def of_log(self, draw: int) -> dict[str, Labelled]:
        """The splits of a log. Those made of training rows vary with its draw."""

        def pose() -> dict[str, Labelled]:
            data = labels.dataset(self._context, self._study.data or "")
            count = posing.option_count(self._study.options, data)
            posed = simulate.pose(self._context, data, count, self.log_size, draw)
            return {name: Labelled(name, rows) for name, rows in posed.items() if rows}

        return self._context.once(("log rows", draw), pose) if self._study.data else {}

    @cached_property
    def whole_labels(self) -> labels.Labels:
        study = self._study
        options = None if study.data else study.options
        return labels.Labels(labels.reference(study.labels or ""), options=options)

    @cached_property
    def excluded(self) -> list[Content]:
        """What the general head must not learn, since the logs' heads are judged on it."""
        if not (self._study.drop_duplicates and (held_out := self._held_out())):
            return []
        states = {row.state for rows in held_out.values() for row in rows}
        judged = {labels.digest(readable_state(state)) for state in states}
        splits = labels.posed(self._context, self.whole_labels).splits
        taught = (
            inline_fields(e.state, e.structured) for split in labels.TAUGHT for e in splits[split]
        )
        return [state for state in taught if labels.digest(state) in judged]

    @cached_property
    def posed_labels(self) -> labels.Posed:
        excluded = sorted(set(map(labels.digest, self.excluded)))
        return labels.posed(self._context, replace(self.whole_labels, excluded=excluded))

    @cached_property
    def of_labels(self) -> dict[str, Labelled]:
        if not self._study.labels:
            return {}
        posed = self.posed_labels
        return {
            OF_LABELS + split: Labelled(f"{posed.name}:{split}", gold_rows(examples))
            for split, examples in posed.splits.items()
        }

    @property
    def taught(self) -> list[Labelled]:
        return [self.of_labels[OF_LABELS + split] for split in labels.TAUGHT]

    def rows(self, split: str, draw: int) -> Labelled:
        """What a head is evaluated on, by the study's name for it."""

        def find() -> Labelled:
            known = self.of_labels if split.startswith(OF_LABELS) else self.of_log(draw)
            if split not in known:
                advice = f"A split of `labels` is named {OF_LABELS}NAME."
                raise unknown("split", split, known, advice)
            return known[split].sample(self._study.sample)

        return self._context.once(("rows", split, draw), find)

    def hashes(self) -> dict[str, dict[str, str]]:
        """By draw, that of each split which the tables use."""
        found: dict[str, dict[str, str]] = {}
        for split, draw in self._used:
            found.setdefault(str(draw), {})[split] = self.rows(split, draw).sha256
        return found

    def _held_out(self) -> dict[str, list[Gold]]:
        return {
            split + f" (draw {draw})" * bool(draw): self.rows(split, draw).rows
            for split, draw in self._used
            if split != LOGGED and not split.startswith(OF_LABELS)
        }

    def check(self) -> list[gates.Checked]:
        """Each data set by itself, and then the general head's against the logs' held-out rows."""
        study = self._study
        named = [(study.data, study.options), (study.labels, self.whole_labels.options)]
        checked = [
            gates.check_data(
                self._context,
                data,
                options=options,
                drop_duplicates=study.drop_duplicates,
                margin=study.leak_margin,
            )
            for data, options in named
            if data
        ]
        if study.labels and (held_out := self._held_out()):
            name = f"{self.name} beside {self.posed_labels.name}"
            taught = [row for split in self.taught for row in split.rows]
            checked.append(gates.check_start(name, taught, held_out))
        return checked
