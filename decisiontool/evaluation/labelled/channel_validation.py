"""`eval --auxiliary`: whether a head's auxiliary channels are good enough for a policy to use."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass

import numpy as np

from decisiontool import provenance
from decisiontool.context import Context, begin_read, begin_write, caution, find_log, note
from decisiontool.data.datasets import auxiliary_labels, sampling
from decisiontool.data.datasets.locations import SINGLE_SPLIT
from decisiontool.errors import InputError, build_unknown_error, join_names
from decisiontool.learning.predictor import Predictor
from decisiontool.routing.rules import Rules
from decisiontool.runs import heads, policy_lookup, run_lookup
from decisiontool.runs.run_lookup import HeadRef
from decisiontool.schema import claims
from decisiontool.schema.channels import ChannelRows
from decisiontool.schema.records import encode_json
from decisiontool.schema.stored_states import unpack_state
from decisiontool.stats import bootstrap, domain_similarity, task_metrics
from decisiontool.stats.bootstrap import Estimate
from decisiontool.stats.scores import Floats
from decisiontool_store import interactions, logs
from decisiontool_store.serving import promotions
from decisiontool_store.sql import Db
from decisiontool_store.tracking import evaluations
from decisiontool_store.tracking.evaluations import StoredValidation
from decisiontool_store.tracking.runs import Run

MIN_CHANNEL_AUROC, MIN_LABEL_AUROC = 0.7, 0.6
"""What the lower end of an interval must reach."""

MIN_CASES = 10
"""Of each kind, for a label to be judged."""

_RECENT_STATES = 2000


@dataclass(frozen=True)
class ChannelLabelResult:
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
    labels: list[ChannelLabelResult]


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
    with begin_read(context) as db:
        log = find_log(db, context)
        run = run_lookup.find_run_or_default(db, log, head)
    if run is None:
        raise InputError("The untrained head has no channels. `train --auxiliary` teaches some.")
    given = [auxiliary] if isinstance(auxiliary, str) else auxiliary
    parts = [
        _unseen(context, run, auxiliary_labels.load(x, context.on_event), split, sample)
        for x in given
    ]
    model, results = heads.load_predictor(context, HeadRef(run)), []
    pooled = auxiliary_labels.merge_channel_rows(rows for _, rows in parts)
    for rows in pooled:
        if rows.name not in model.channels:
            advice = "`train --auxiliary` teaches one."
            raise InputError(
                f"{run.name}: {build_unknown_error('channel', rows.name, model.channels, advice)}"
            )
    for rows in pooled:
        data = ", ".join(name for name, each in parts if each.name == rows.name)
        note(context, f"Validating the {rows.name} channel on {len(rows.texts):,} texts.")
        results.append(_judged(model, run, rows, data))
    with begin_write(context) as db:
        for rows, result in zip(pooled, results, strict=True):
            stored = StoredValidation(asdict(result), domain_similarity.count_words(rows.texts))
            evaluations.add_validation(
                db, run_lookup.get_uncorrected_run(db, run).run_id, rows.name, stored
            )
        live = promotions.get_live_policy(db, log.log_id)
    if live.run_id == run.run_id:
        try:
            check_conditions(context, log, policy_lookup.parse_rules(live), run)
        except InputError as error:
            caution(
                context,
                f"The live policy would now be refused. {error.summary}",
                "policy_now_invalid",
            )
    return results


def _unseen(
    context: Context,
    run: Run,
    data: auxiliary_labels.ChannelDataset,
    split: str | None,
    sample: int | None,
) -> tuple[str, ChannelRows]:
    usual = (name for name in ("validation", "test", SINGLE_SPLIT, "train") if name in data.splits)
    if (split := split or next(usual, "")) not in data.splits:
        raise build_unknown_error("split", split, data.splits, "Name one with --split.")
    rows = data.splits[split]
    states = list(map(encode_json, rows.texts))
    seen = heads.find_seen_states(context, run, states)
    new = [place for place, state in enumerate(states) if not seen.get(state)]
    if not new:
        raise InputError(f"{run.name} was trained on every text of {data.name}. Name others.")
    wanted = {new[i] for i in sampling.sample_indices(len(new), sample)}
    name = data.name if split in (SINGLE_SPLIT, "train") else f"{data.name}:{split}"
    return name, auxiliary_labels.filter_channel_rows(
        rows, [place in wanted for place in range(len(states))]
    )


def _judged(model: Predictor, run: Run, rows: ChannelRows, data: str) -> ChannelResult:
    labels = model.channels[rows.name]
    scores, targets = model.predict_auxiliary(rows.texts)[rows.name].T, rows.targets(labels).T
    positives, known = (targets == 1).sum(axis=1), (~np.isnan(targets)).sum(axis=1)
    enough = np.flatnonzero(np.minimum(positives, known - positives) >= MIN_CASES).tolist()

    def figures(counts: Floats) -> Floats:
        return np.stack([task_metrics.auroc(scores[i], targets[i], counts) for i in enough], axis=1)

    overall, each = None, {}
    if enough:
        samples = bootstrap.resample_statistic(figures, np.arange(len(rows.texts)))
        overall = bootstrap.summarise(samples.mean(axis=1))
        each = dict(zip(enough, map(bootstrap.summarise, samples.T), strict=True))
    validated = _reaches(overall, MIN_CHANNEL_AUROC)
    return ChannelResult(
        *(run.name, rows.name, data),
        provenance.hash_rows(zip(rows.texts, rows.known, strict=True)),
        *(len(rows.texts), overall, validated),
        labels=[
            ChannelLabelResult(
                *(label, int(known[i]), int(positives[i]), each.get(i)),
                validated=validated and _reaches(each.get(i), MIN_LABEL_AUROC),
            )
            for i, label in enumerate(labels)
        ],
    )


def _reaches(auroc: Estimate | None, level: float) -> bool:
    return auroc is not None and auroc.low is not None and auroc.low >= level


def read_validations(db: Db, run: Run | None) -> dict[str, StoredValidation]:
    return evaluations.read_latest_validations(
        db, run_lookup.get_uncorrected_run(db, run).run_id if run else None
    )


def check_conditions(context: Context, log: logs.Log | None, rules: Rules, run: Run | None) -> None:
    """Refuse a condition on what isn't validated for this head, and warn of another domain."""
    if not rules.conditions:
        return
    with begin_read(context) as db:
        found, head = read_validations(db, run), run.name if run else run_lookup.START
        recent = interactions.read_recent_states(db, log.log_id, _RECENT_STATES) if log else []
    for condition in rules.conditions:
        if (own := found.get(condition.channel)) is None or not own.summary["validated"]:
            why = (
                f"It failed on {own.summary['data']}." if own else "`eval --auxiliary` judges one."
            )
            raise InputError(f"The channel {condition.channel!r} isn't validated for {head}. {why}")
        labels = {each["label"]: each["validated"] for each in own.summary["labels"]}
        if condition.label not in labels:
            raise build_unknown_error(f"{condition.channel} label", condition.label, labels)
        if not labels[condition.label]:
            raise InputError(
                f"The label {condition.label!r} isn't validated for {head}, on "
                f"{own.summary['data']}. These are: {join_names(k for k in labels if labels[k])}."
            )
    counts = domain_similarity.count_words(
        [claims.split_claim_state(unpack_state(state)[0])[0] for state in recent]
    )
    for name in dict.fromkeys(condition.channel for condition in rules.conditions):
        if len(recent) < domain_similarity.MIN_TEXTS:
            doubt = "and the log has too few states to show that it is of the same domain"
        elif (
            domain_similarity.word_similarity(found[name].vocabulary, counts)
            < domain_similarity.MIN_SIMILARITY
        ):
            doubt = "which is from another domain than this log's states"
        else:
            continue
        caution(
            context,
            f"The {name} channel was validated on {found[name].summary['data']}, {doubt}. Check it "
            f"on texts of your own, with `eval --auxiliary {name}=FILE`.",
            "channel_domain_shift",
        )
