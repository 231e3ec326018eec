"""Turns requests into logged replies. `decide` and `serve` both use this pipeline."""

import secrets
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from pathlib import Path

import numpy as np

from decisiontool.context import Context
from decisiontool.data.media_files import MediaCopier, resolve_state_paths
from decisiontool.errors import InputError
from decisiontool.runs.run_lookup import START
from decisiontool.serving.decision_log import PreparedRequest, build_entry
from decisiontool.serving.live_model import LiveModel
from decisiontool.serving.store import ServingStore, WorkspaceStore
from decisiontool_runtime.deciding.action_selection import select_actions
from decisiontool_runtime.deciding.replies import Reply, build_reply
from decisiontool_runtime.deciding.requests import (
    RequestField,
    build_request_fields,
)
from decisiontool_runtime.heads.predictor import Predictor
from decisiontool_runtime.routing.exploration import EPSILON, NONE, ExplorationRule
from decisiontool_runtime.schema.api import DecisionRequest
from decisiontool_runtime.schema.media import list_media_keys
from decisiontool_runtime.schema.questions import Choice, Question
from decisiontool_runtime.schema.records import DEFAULT_QUESTION, Record
from decisiontool_runtime.schema.stored_states import pack_state

_MAX_CACHED_QUESTIONS = 1000
_OPTIONS_COUNTED_FIRST = 100
_PROMPT_TOKENS_PER_OPTION = 24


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
        fields = build_request_fields(request, record_id, packed, catalog)
        for name, question in request.questions.items():
            self._warn_if_similar(name, question)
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
        decisions = select_actions(model.setup, records, fits, self._rule, self._random, shadow)
        if self.config.logged:
            # The log is created only now, so that invalid input creates nothing.
            model.open_log()
        setup = model.setup
        replies = [
            build_reply(setup, prepared.request, prepared.record, decision, fit)
            for prepared, decision, fit in zip(batch, decisions, fits, strict=True)
        ]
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
