"""`eval --auxiliary`: whether a head's auxiliary channels are good enough for a policy to use."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING

import numpy as np

from decisiontool import provenance
from decisiontool.data import channels, posing
from decisiontool.data.places import WHOLE_FILE
from decisiontool.errors import InputError, listed, unknown
from decisiontool.policy.rules import Rules
from decisiontool.schema import claims
from decisiontool.schema.channels import ChannelRows
from decisiontool.schema.records import encoded
from decisiontool.schema.structured import unpack
from decisiontool.stats import bootstrap, ranking, vocabulary
from decisiontool.stats.bootstrap import Estimate
from decisiontool.stats.scores import Floats
from decisiontool.workflows import heads, naming, standing
from decisiontool.workflows.context import Context, caution, find_log, note, reading, writing
from decisiontool_store import interactions, logs, promotions, validations
from decisiontool_store.runs import Run
from decisiontool_store.sql import Db
from decisiontool_store.validations import Validation

if TYPE_CHECKING:
    from decisiontool.learning.head import AnyHead

CHANNEL_AUROC, LABEL_AUROC = 0.7, 0.6
"""What the lower end of an interval must reach."""

FEWEST_CASES = 10
"""Of each kind, for a label to be judged."""

_RECENT_STATES = 2000


@dataclass(frozen=True)
class LabelResult:
    label: str
    n: int
    positives: int
    auroc: Estimate | None
    validated: bool


@dataclass(frozen=True)
class ChannelResult:
    head: str
    channel: str
    data: str
    data_sha256: str
    n: int
    auroc: Estimate | None
    """The mean over the labels that have enough cases."""
    validated: bool
    labels: list[LabelResult]


def validate_channels(
    context: Context,
    /,
    auxiliary: str | Sequence[str],
    head: str | None = None,
    *,
    split: str | None = None,
    sample: int | None = None,
) -> list[ChannelResult]:
    """Test auxiliary channels on labelled texts that the head wasn't trained on."""
    with reading(context) as db:
        log = find_log(db, context)
        run = naming.find(db, log, head or naming.default(db, log))
    if run is None:
        raise InputError("The untrained head has no channels. `train --auxiliary` teaches some.")
    given = [auxiliary] if isinstance(auxiliary, str) else auxiliary
    parts = [
        _unseen(context, run, channels.load(x, context.on_event), split, sample) for x in given
    ]
    model, results = heads.load(context, run), []
    pooled = channels.joined(rows for _, rows in parts)
    for rows in pooled:
        if rows.name not in model.channels:
            advice = "`train --auxiliary` teaches one."
            raise InputError(f"{run.name}: {unknown('channel', rows.name, model.channels, advice)}")
    for rows in pooled:
        data = ", ".join(name for name, each in parts if each.name == rows.name)
        note(context, f"Validating the {rows.name} channel on {len(rows.texts):,} texts.")
        results.append(_judged(model, run, rows, data))
    with writing(context) as db:
        for rows, result in zip(pooled, results, strict=True):
            stored = Validation(asdict(result), vocabulary.counts_of(rows.texts))
            validations.add(db, naming.uncorrected(db, run).run_id, rows.name, stored)
        live = promotions.live_policy(db, log.log_id)
    if live.run_id == run.run_id:
        try:
            vet(context, log, standing.rules_of(live), run)
        except InputError as error:
            caution(context, f"The live policy would now be refused. {error.summary}")
    return results


def _unseen(
    context: Context, run: Run, data: channels.ChannelData, split: str | None, sample: int | None
) -> tuple[str, ChannelRows]:
    usual = (name for name in ("validation", "test", WHOLE_FILE, "train") if name in data.splits)
    if (split := split or next(usual, "")) not in data.splits:
        raise unknown("split", split, data.splits, "Name one with --split.")
    rows = data.splits[split]
    states = list(map(encoded, rows.texts))
    seen = heads.seen_states(context, run, states)
    new = [place for place, state in enumerate(states) if not seen.get(state)]
    if not new:
        raise InputError(f"{run.name} was trained on every text of {data.name}. Name others.")
    wanted = {new[i] for i in posing.sampled_places(len(new), sample)}
    name = data.name if split in (WHOLE_FILE, "train") else f"{data.name}:{split}"
    return name, channels.only(rows, [place in wanted for place in range(len(states))])


def _judged(model: "AnyHead", run: Run, rows: ChannelRows, data: str) -> ChannelResult:
    from decisiontool.learning import auxiliary

    labels = model.channels[rows.name]
    scores, targets = auxiliary.predict(model, rows.texts)[rows.name].T, rows.targets(labels).T
    positives, known = (targets == 1).sum(axis=1), (~np.isnan(targets)).sum(axis=1)
    enough = np.flatnonzero(np.minimum(positives, known - positives) >= FEWEST_CASES).tolist()

    def figures(counts: Floats) -> Floats:
        return np.stack([ranking.auroc(scores[i], targets[i], counts) for i in enough], axis=1)

    overall, each = None, {}
    if enough:
        samples = bootstrap.values_of(figures, np.arange(len(rows.texts)))
        overall = bootstrap.summarise(samples.mean(axis=1))
        each = dict(zip(enough, map(bootstrap.summarise, samples.T), strict=True))
    validated = _reaches(overall, CHANNEL_AUROC)
    return ChannelResult(
        *(run.name, rows.name, data),
        provenance.sha256_of_rows(zip(rows.texts, rows.known, strict=True)),
        *(len(rows.texts), overall, validated),
        labels=[
            LabelResult(
                *(label, int(known[i]), int(positives[i]), each.get(i)),
                validated=validated and _reaches(each.get(i), LABEL_AUROC),
            )
            for i, label in enumerate(labels)
        ],
    )


def _reaches(auroc: Estimate | None, level: float) -> bool:
    return auroc is not None and auroc.low is not None and auroc.low >= level


def of_run(db: Db, run: Run | None) -> dict[str, Validation]:
    return validations.newest(db, naming.uncorrected(db, run).run_id if run else None)


def vet(context: Context, log: logs.Log | None, rules: Rules, run: Run | None) -> None:
    """Refuse a condition on what isn't validated for this head, and warn of another domain."""
    if not rules.conditions:
        return
    with reading(context) as db:
        found, head = of_run(db, run), run.name if run else naming.START
        recent = interactions.recent_states(db, log.log_id, _RECENT_STATES) if log else []
    for condition in rules.conditions:
        if (own := found.get(condition.channel)) is None or not own.summary["validated"]:
            why = (
                f"It failed on {own.summary['data']}." if own else "`eval --auxiliary` judges one."
            )
            raise InputError(f"The channel {condition.channel!r} isn't validated for {head}. {why}")
        labels = {each["label"]: each["validated"] for each in own.summary["labels"]}
        if condition.label not in labels:
            raise unknown(f"{condition.channel} label", condition.label, labels)
        if not labels[condition.label]:
            raise InputError(
                f"The label {condition.label!r} isn't validated for {head}, on "
                f"{own.summary['data']}. These are: {listed(k for k in labels if labels[k])}."
            )
    counts = vocabulary.counts_of([claims.parts_of(unpack(state)[0])[0] for state in recent])
    for name in dict.fromkeys(condition.channel for condition in rules.conditions):
        if len(recent) < vocabulary.FEWEST_TEXTS:
            doubt = "and the log has too few states to show that it is of the same domain"
        elif vocabulary.likeness(found[name].vocabulary, counts) < vocabulary.ALIKE:
            doubt = "which is from another domain than this log's states"
        else:
            continue
        caution(
            context,
            f"The {name} channel was validated on {found[name].summary['data']}, {doubt}. Check it "
            f"on texts of your own, with `eval --auxiliary {name}=FILE`.",
        )
