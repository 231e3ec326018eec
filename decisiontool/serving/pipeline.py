"""From requests to logged replies. `decide` and `serve` both come through here."""

import secrets
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np

from decisiontool.context import (
    Context,
    begin_read,
    caution,
    get_media_folder,
    note,
    resolve_log_name,
)
from decisiontool.data import media_files
from decisiontool.data.suggestion_cells import parse_suggestions
from decisiontool.errors import InputError, join_names
from decisiontool.learning.predictor import Fit, Predictor
from decisiontool.logs.option_catalog import OptionCatalog
from decisiontool.runs.run_lookup import START, HeadRef
from decisiontool.schema import api
from decisiontool.schema.api import DecisionRequest, FieldDecision
from decisiontool.schema.media import list_media_keys
from decisiontool.schema.questions import Choice, Question
from decisiontool.schema.records import DEFAULT_QUESTION, Record
from decisiontool.schema.stored_states import pack_state
from decisiontool.serving import action_selection
from decisiontool.serving.action_selection import AuxiliaryValues
from decisiontool.serving.decision_log import DecisionLog, PreparedRequest, RequestField
from decisiontool.serving.live_model import LiveModel
from decisiontool.stats.exploration import EPSILON, NONE, ExplorationRule
from decisiontool_store import logs

Reply = dict[str, Any]

_MAX_CACHED_QUESTIONS = 1000
_OPTIONS_COUNTED_FIRST = 100
_TOKENS_AROUND_AN_OPTION = 24


class TokenLimitError(InputError):
    """A request would keep the head busy for too long."""


@dataclass(frozen=True)
class DecideConfig:
    """How to answer requests. `Workspace.decider` describes the fields."""

    head: str | None = None
    policy: str | int | None = None
    profile: str | None = None
    explore: float = 0.0
    rule: str | None = None
    seed: int | None = None
    logged: bool = True
    shadow: bool = False
    most_tokens: int | None = None
    """How much the head may read for one request."""

    def checked_rule(self) -> ExplorationRule:
        explore = self.explore
        rule = ExplorationRule.from_flags(
            self.rule or (EPSILON if explore else NONE), explore, "--explore"
        )
        if rule.name == NONE and explore:
            raise InputError(
                "The rule none never explores, so it can't be combined with --explore."
            )
        if self.shadow and (rule.name != NONE or not self.logged):
            raise InputError(
                "--shadow logs what it recommends, and takes nothing, so it can't be "
                "combined with --no-log, --explore or --rule."
            )
        if self.seed is not None and self.seed < 0:
            raise InputError(f"--seed is {self.seed}, but can't be negative.")
        return rule


class DecisionPipeline:
    """For one thread at a time."""

    def __init__(self, context: Context, config: DecideConfig) -> None:
        self.exploration_rule, self._shadow = config.checked_rule(), config.shadow
        self._context, self._most_tokens, self._mentioned = context, config.most_tokens, set[str]()
        self._random, self._media = np.random.default_rng(config.seed), get_media_folder(context)
        with begin_read(context) as db:
            self.log_name = resolve_log_name(db, context)
            others = [log.name for log in logs.list_all(db)]
        if others and self.log_name not in others:
            caution(
                context,
                f"There is no log {self.log_name} yet, so it has no trained head. This workspace "
                f"has {join_names(others)}.",
                "unknown_log",
            )
        named = (config.head, config.policy, config.profile)
        self.live_model = LiveModel(
            context, self.log_name, *named, self.exploration_rule.name != NONE
        )
        self.decision_log = DecisionLog(context, self.log_name) if config.logged else None
        note(
            context,
            f"{'Shadowing' if self._shadow else 'Deciding'} with {self.live_model.name}"
            f"{' (untrained)' * (self.live_model.name == START)} under policy "
            f"{self.live_model.policy.version}, "
            + (f"into the log {self.log_name}." if self.decision_log else "unlogged."),
        )

    def refresh(self) -> None:
        """Call it before each batch, to follow what other processes have changed."""
        self.live_model.catalog.trim_caches(_MAX_CACHED_QUESTIONS)
        self.live_model.refresh()
        if self.decision_log is not None:
            self.decision_log.refresh()

    def open_log(self) -> None:
        if self.decision_log is not None:
            live = self.live_model
            live.run = self.decision_log.open(HeadRef(live.run) if live.run else live.head_ref)

    def answer(
        self, requests: Sequence[DecisionRequest | Exception], usual: Choice | None = None
    ) -> list[Reply | Exception]:
        """A reply to each, on disk if it is logged, or else why it is refused. If this raises,
        none was logged. `usual` is the log's own question, which a request may have been lent."""
        answered: dict[int, Reply | Exception] = {}
        cases, copies = dict[int, PreparedRequest](), list[media_files.MediaCopier]()
        for place, request in enumerate(requests):
            if isinstance(request, Exception):
                answered[place] = request
                continue
            try:
                cases[place] = self._case(request, usual, own := media_files.MediaCopier())
                copies.append(own)
            except (ValueError, InputError) as error:
                answered[place] = error
        if cases:
            answered |= zip(cases, self._answer(list(cases.values()), copies), strict=True)
        return [answered[place] for place in range(len(requests))]

    def _case(
        self, request: DecisionRequest, usual: Choice | None, copies: media_files.MediaCopier
    ) -> PreparedRequest:
        head, catalogue = self.live_model.predictor, self.live_model.catalog
        if (
            request.id is not None
            and self.decision_log
            and self.decision_log.is_id_taken(request.id)
        ):
            raise ValueError(
                "the log already has an interaction with this id, or had until an erasure"
            )
        record_id, named = request.id or secrets.token_hex(8), list_media_keys(request.state)
        reads = bool(named) and head.supports.media.issuperset(named)
        own = media_files.resolve_state_paths(request.state, Path()) if reads else request.state
        state = pack_state(
            copies.rename_files(own) if self.decision_log and reads else own, request.structured
        )
        slots = []
        for name, question in request.questions.items():
            asked = catalogue.encode_request_question(name, question)
            self._mention(name, question)
            labels = asked.option_ids if question.type == "independent" else [""]
            slots += [RequestField(record_id, name, label, asked, state) for label in labels]
        if request.suggestion is not None:
            slots = _with_suggestions(slots, request.suggestion, catalogue)
        record = catalogue.build_record(slots, own, request.structured)
        head.check([record])
        if self._most_tokens is not None and _most_read(slots) > self._most_tokens:
            _check_tokens(head, record, self._most_tokens)
        lent = usual is not None and request.questions.get(DEFAULT_QUESTION) is usual
        return PreparedRequest(request, record, slots, self._shadow, lent)

    def _mention(self, name: str, question: Question) -> None:
        if name in self._mentioned or len(self._mentioned) >= _MAX_CACHED_QUESTIONS:
            return
        self._mentioned.add(name)
        if meant := self.live_model.catalog.find_similar_question(name, question):
            caution(
                self._context,
                f"The question {name!r} has the options of the log's {meant!r}, but is another "
                f"question, with no share in its thresholds and renames. Ask it as {meant!r}.",
                "similar_question",
            )

    def _answer(
        self, cases: list[PreparedRequest], copies: list[media_files.MediaCopier]
    ) -> list[Reply | Exception]:
        acting, records = self.live_model, [case.record for case in cases]
        fits = acting.predictor.fits(records)
        taken = action_selection.select_actions(
            acting, records, fits, self.exploration_rule, self._random, self._shadow
        )
        self.open_log()
        answered: list[Reply | Exception] = [
            self._reply(case, *own, fit) for case, own, fit in zip(cases, taken, fits, strict=True)
        ]
        if self.decision_log is None or acting.run is None:
            return answered
        for each in copies:
            each.write(self._media, durably=True)
        earlier = self.decision_log.append(cases, taken, answered, acting.run, acting.policy)
        for place, (case, receipt) in enumerate(zip(cases, earlier, strict=True)):
            if receipt is not None and receipt.digest == case.digest:
                answered[place] = receipt.reply | {"repeated": True}
            elif receipt is not None:
                answered[place] = ValueError("this id was already used for another request")
        return answered

    def _reply(
        self,
        case: PreparedRequest,
        taken: list[FieldDecision],
        auxiliary: AuxiliaryValues,
        fit: Fit,
    ) -> Reply:
        by_question: dict[str, list[FieldDecision]] = {}
        for slot, each in zip(case.request_fields, taken, strict=True):
            by_question.setdefault(slot.question, []).append(each)
        return {
            "id": case.record.id,
            "model": self.live_model.name,
            "policy": self.live_model.policy.version,
            "answers": {
                name: api.build_answer(question, by_question[name])
                for name, question in case.request.questions.items()
            },
            "usage": {"input_tokens": fit.tokens, "output_tokens": 0},
            **({"auxiliary": auxiliary} if auxiliary else {}),
            **({"overlong": fit.overlong} if fit.overlong else {}),
        }


def _with_suggestions(
    slots: list[RequestField], given: Any, catalogue: OptionCatalog
) -> list[RequestField]:
    """The slots, each with the id of the option that was suggested for it. Raises ValueError."""
    asked = {slot.question: slot.asked for slot in slots}
    ids = {
        q: {catalogue.get_name(q, key): key for key in own.option_ids} for q, own in asked.items()
    }
    menus = {question: (own.kind, list(ids[question])) for question, own in asked.items()}
    try:
        picked = parse_suggestions(given, menus, catalogue.resolve_names)
    except ValueError as error:
        raise ValueError(f"suggestion: {error}") from None
    keys = {
        (question, label and ids[question][label]): name if label else ids[question][name]
        for (question, label), name in picked.items()
    }
    return [slot._replace(suggestion=keys.get((slot.question, slot.label))) for slot in slots]


def _most_read(slots: Sequence[RequestField]) -> int:
    """The tokens if each byte were one, and the state were read anew for each option."""
    each, total = len(slots[0].state.encode()) + _TOKENS_AROUND_AN_OPTION, 0
    for asked in {slot.question: slot.asked for slot in slots}.values():
        total += len(asked.option_ids) * (each + len(asked.instructions.encode()))
        total += len("".join([asked.descriptions, *asked.option_ids]).encode())
    return total


def _check_tokens(head: Predictor, record: Record, most: int) -> None:
    """Ever more of its fields are counted, so that counting never takes much more than `most`."""
    totals = list(accumulate(len(field.options) for field in record.fields))
    options, fields = _OPTIONS_COUNTED_FIRST, 0
    while fields < len(totals):
        fields, options = bisect_left(totals, options) + 1, 2 * options
        if head.fits([replace(record, fields=record.fields[:fields])])[0].tokens > most:
            raise TokenLimitError(
                f"the head would read more than {most:,} tokens (--max-tokens). Some heads read "
                "the state anew for each question and level, so ask fewer at once, or send less"
            )
