"""Turns requests into logged replies. `decide` and `serve` both use this pipeline."""

import secrets
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from pathlib import Path
from typing import Any, Literal, NotRequired, TypedDict, final

import numpy as np

from decisiontool.context import Context
from decisiontool.data.media_files import MediaCopier, resolve_state_paths
from decisiontool.data.suggestion_cells import parse_suggestions
from decisiontool.errors import InputError
from decisiontool.learning.predictor import Fit, Predictor
from decisiontool.logs.option_catalog import OptionCatalog
from decisiontool.runs.run_lookup import START
from decisiontool.schema.api import DecisionRequest, FieldDecision, build_answer
from decisiontool.schema.media import list_media_keys
from decisiontool.schema.questions import Choice, Question
from decisiontool.schema.records import DEFAULT_QUESTION, Record
from decisiontool.schema.stored_states import pack_state
from decisiontool.serving.action_selection import RecordDecision, select_actions
from decisiontool.serving.decision_log import PreparedRequest, RequestField, build_entry
from decisiontool.serving.live_model import LiveModel
from decisiontool.serving.store import ServingStore, WorkspaceStore
from decisiontool.stats.exploration import EPSILON, NONE, ExplorationRule

_MAX_CACHED_QUESTIONS = 1000
_OPTIONS_COUNTED_FIRST = 100
_PROMPT_TOKENS_PER_OPTION = 24


class TokenUsage(TypedDict):
    input_tokens: int
    output_tokens: int


@final
class Reply(TypedDict):
    """The reply to a request that was answered."""

    id: str
    model: str
    """The name of the head that answered."""
    policy: int
    answers: dict[str, dict[str, Any]]
    """The answer to each question, by its name. The keys depend on the question's type."""
    usage: TokenUsage
    auxiliary: NotRequired[dict[str, dict[str, float]]]
    overlong: NotRequired[Literal["chunked", "truncated", "deferred"]]
    repeated: NotRequired[bool]
    """Present if the request is a retry, which gets the first reply and isn't logged again."""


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
    max_tokens: int | None = None
    """The most tokens that the head may read for one request."""

    def validate(self) -> ExplorationRule:
        """Raise `InputError` if the settings conflict, and return their exploration rule."""
        name = self.rule or (EPSILON if self.explore else NONE)
        rule = ExplorationRule.from_flags(name, self.explore, "--explore")
        if rule.name == NONE and self.explore:
            raise InputError("--rule none never explores, so it can't be combined with --explore.")
        if self.shadow and (rule.name != NONE or not self.logged):
            raise InputError(
                "--shadow logs a recommendation and takes no action, so it can't be combined "
                "with --no-log, --explore or --rule."
            )
        if self.seed is not None and self.seed < 0:
            raise InputError(f"--seed is {self.seed}, but can't be negative.")
        return rule


class DecisionPipeline:
    """Validates, answers and logs batches of requests. Use it from one thread at a time."""

    def __init__(self, context: Context, config: DecideConfig) -> None:
        self._context, self.config, self._rule = context, config, config.validate()
        self._random, self._media = np.random.default_rng(config.seed), context.media_folder
        self._seen_questions: set[str] = set()
        self.explores = self._rule.name != NONE
        self.store: ServingStore = WorkspaceStore(context)
        self.model = LiveModel(
            context, self.store, config.head, config.policy, config.profile, self.explores
        )
        if config.logged:
            self.store.refresh_ids(wait=True)
        name, version = self.model.deployment.head_name, self.model.deployment.policy.version
        verb = "Shadowing" if config.shadow else "Deciding"
        head = f"{name} (untrained)" if name == START else name
        target = f"into the log {self.store.log_name!r}" if config.logged else "without logging"
        context.note(f"{verb} with {head} under policy {version}, {target}.")

    def refresh(self) -> None:
        """Pick up what other processes have changed. Call this before each batch."""
        self.model.deployment.catalog.trim_caches(_MAX_CACHED_QUESTIONS)
        self.model.refresh()
        if self.config.logged:
            self.store.refresh_ids(wait=False)

    def answer(
        self, requests: Sequence[DecisionRequest | Exception], log_question: Choice | None = None
    ) -> list[Reply | Exception]:
        """Return each request's reply, or the reason why it is refused.

        Logged decisions are durable when this returns. If it raises, none was logged.

        Args:
            requests: An exception among them is passed through as that request's result.
            log_question: The question that was given to requests that named no options.
        """
        results: dict[int, Reply | Exception] = {}
        valid: dict[int, PreparedRequest] = {}
        copiers = []
        for index, request in enumerate(requests):
            if isinstance(request, Exception):
                results[index] = request
                continue
            try:
                valid[index] = self._prepare(request, log_question, copier := MediaCopier())
                copiers.append(copier)
            except (ValueError, InputError) as error:
                results[index] = error
        if valid:
            results |= zip(valid, self._decide(list(valid.values()), copiers), strict=True)
        return [results[index] for index in range(len(requests))]

    def _prepare(
        self, request: DecisionRequest, log_question: Choice | None, copier: MediaCopier
    ) -> PreparedRequest:
        head, catalog, config = self.model.predictor, self.model.deployment.catalog, self.config
        if config.logged and request.id is not None and self.store.is_id_taken(request.id):
            raise ValueError("the log already has an interaction with this id, or an erased one")
        record_id, media_keys = request.id or secrets.token_hex(8), list_media_keys(request.state)
        reads_media = bool(media_keys) and head.supports.media.issuperset(media_keys)
        state = resolve_state_paths(request.state, Path()) if reads_media else request.state
        logged_state = copier.rename_files(state) if config.logged and reads_media else state
        packed = pack_state(logged_state, request.structured)
        fields = []
        for name, question in request.questions.items():
            asked = catalog.encode_request_question(name, question)
            self._warn_if_similar(name, question)
            labels = asked.option_ids if question.type == "independent" else [""]
            fields += [RequestField(record_id, name, label, asked, packed) for label in labels]
        if request.suggestion is not None:
            fields = _add_suggestions(fields, request.suggestion, catalog)
        record = catalog.build_record(fields, state, request.structured)
        head.check([record])
        if config.max_tokens is not None and _bound_tokens(fields) > config.max_tokens:
            _check_tokens(head, record, config.max_tokens)
        is_default = bool(log_question) and request.questions.get(DEFAULT_QUESTION) is log_question
        return PreparedRequest(request, record, fields, config.shadow, is_default)

    def _warn_if_similar(self, name: str, question: Question) -> None:
        """Warn once if a question looks like one of the log's under another name."""
        if name in self._seen_questions or len(self._seen_questions) >= _MAX_CACHED_QUESTIONS:
            return
        self._seen_questions.add(name)
        if known := self.model.deployment.catalog.find_similar_question(name, question):
            warning = (
                f"The question {name!r} has the same options as the log's {known!r}, but doesn't "
                f"share its thresholds and renames. Ask it as {known!r}."
            )
            self._context.caution(warning, "similar_question")

    def _decide(
        self, batch: list[PreparedRequest], copiers: list[MediaCopier]
    ) -> Sequence[Reply | Exception]:
        model, records = self.model, [prepared.record for prepared in batch]
        fits = model.predictor.fits(records)
        shadow = self.config.shadow
        decisions = select_actions(model, records, fits, self._rule, self._random, shadow)
        if self.config.logged:
            # The log is created only now, so that invalid input creates nothing.
            model.open_log()
        replies = list(map(self._build_reply, batch, decisions, fits))
        if not self.config.logged:
            return replies
        for copier in copiers:
            copier.write(self._media, durably=True)
        rows = zip(batch, decisions, replies, strict=True)
        receipts = self.store.append_decisions(
            [build_entry(*row, model.deployment) for row in rows]
        )
        results: list[Reply | Exception] = list(replies)
        for index, (prepared, receipt) in enumerate(zip(batch, receipts, strict=True)):
            if receipt is not None and receipt.digest == prepared.digest:
                results[index] = receipt.reply | {"repeated": True}
            elif receipt is not None:
                results[index] = ValueError("this id was already used for another request")
        return results

    def _build_reply(self, prepared: PreparedRequest, decision: RecordDecision, fit: Fit) -> Reply:
        by_question: dict[str, list[FieldDecision]] = {}
        for field, field_decision in zip(prepared.fields, decision.fields, strict=True):
            by_question.setdefault(field.question, []).append(field_decision)
        questions = prepared.request.questions
        reply: Reply = {
            "id": prepared.record.id,
            "model": self.model.deployment.head_name,
            "policy": self.model.deployment.policy.version,
            "answers": {name: build_answer(q, by_question[name]) for name, q in questions.items()},
            "usage": {"input_tokens": fit.tokens, "output_tokens": 0},
        }
        if decision.auxiliary:
            reply["auxiliary"] = decision.auxiliary
        if fit.overlong:
            reply["overlong"] = fit.overlong
        return reply


def _add_suggestions(
    fields: list[RequestField], suggestion: Any, catalog: OptionCatalog
) -> list[RequestField]:
    """Return the fields, each with the id of its suggested option. Raise ValueError if invalid."""
    asked = {field.question: field.asked for field in fields}
    ids = {q: {catalog.get_name(q, key): key for key in asked[q].option_ids} for q in asked}
    offered = {question: (asked[question].kind, list(ids[question])) for question in asked}
    try:
        picked = parse_suggestions(suggestion, offered, catalog.resolve_names)
    except ValueError as error:
        raise ValueError(f"suggestion: {error}") from None
    keys = {
        (question, label and ids[question][label]): name if label else ids[question][name]
        for (question, label), name in picked.items()
    }
    return [field._replace(suggestion=keys.get((field.question, field.label))) for field in fields]


def _bound_tokens(fields: Sequence[RequestField]) -> int:
    """Return an upper bound on the tokens: one per byte, with the state reread for each option."""
    per_option, total = len(fields[0].state.encode()) + _PROMPT_TOKENS_PER_OPTION, 0
    for asked in {field.question: field.asked for field in fields}.values():
        total += len(asked.option_ids) * (per_option + len(asked.instructions.encode()))
        total += len("".join([asked.descriptions, *asked.option_ids]).encode())
    return total


def _check_tokens(head: Predictor, record: Record, max_tokens: int) -> None:
    """Raise `TokenLimitError` if the head would read too many tokens for the record.

    The number of options counted doubles each time, so a huge request is refused before all of it
    is tokenized.
    """
    totals = list(accumulate(len(field.options) for field in record.fields))
    options, fields = _OPTIONS_COUNTED_FIRST, 0
    while fields < len(totals):
        fields, options = bisect_left(totals, options) + 1, 2 * options
        if head.fits([replace(record, fields=record.fields[:fields])])[0].tokens > max_tokens:
            raise TokenLimitError(
                f"the head would read more than {max_tokens:,} tokens (--max-tokens). Some heads "
                "reread the state for each question and level, so ask fewer, or shorten the state"
            )
