"""Answers requests from an exported folder, through the same steps as `decisiontool decide`."""

import secrets
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from threading import Lock
from typing import Any

import numpy as np

from decisiontool_runtime.deciding.action_selection import DecisionSetup, select_actions
from decisiontool_runtime.deciding.option_resolver import OptionResolver
from decisiontool_runtime.deciding.replies import ErrorReply, Reply, build_error_reply, build_reply
from decisiontool_runtime.deciding.requests import build_request_fields
from decisiontool_runtime.errors import InputError
from decisiontool_runtime.export.decision_file import DecisionFile, build_rows
from decisiontool_runtime.export.manifest import read_export_manifest
from decisiontool_runtime.export.models import load_exported_scorer
from decisiontool_runtime.heads.predictor import ScorerPredictor
from decisiontool_runtime.parsing.request_parser import parse_request
from decisiontool_runtime.routing.exploration import NONE, ExplorationRule
from decisiontool_runtime.schema.api import DecisionRequest
from decisiontool_runtime.schema.records import Record

_REQUESTS_PER_BATCH = 512
_MAX_CACHED_QUESTIONS = 1000
_NO_EXPLORATION = ExplorationRule(NONE, 0.0)


class DecisionRuntime:
    """An exported head and its policy. Make one with `load`. Any thread may call it."""

    def __init__(self, folder: Path, log: Path | None) -> None:
        folder = folder.absolute()  # Models load on first use, perhaps from another directory.
        manifest = read_export_manifest(folder)
        self.head, self.policy = manifest.head, manifest.policy
        predictor = ScorerPredictor(load_exported_scorer(folder, manifest))
        options, rules = OptionResolver(manifest.options), manifest.parse_rules()
        self._setup = DecisionSetup(predictor, self.head, options, rules, self.policy)
        self._log = None if log is None else DecisionFile(log)
        self._random, self._lock = np.random.default_rng(), Lock()

    def decide(self, requests: Iterable[Mapping[str, Any]]) -> list[Reply | ErrorReply]:
        """Return one reply for each request, in order. With a log, they are on disk by then.

        An invalid request's reply has `error` and no answers.
        """
        if isinstance(requests, Mapping | str):
            raise InputError('decide takes a list of requests, as in [{"state": "some text"}].')
        values, replies = list(requests), []
        for start in range(0, len(values), _REQUESTS_PER_BATCH):
            with self._lock:
                replies += self._decide_batch(values[start : start + _REQUESTS_PER_BATCH])
        return replies

    def _decide_batch(self, values: Sequence[Any]) -> list[Reply | ErrorReply]:
        setup, valid = self._setup, {}
        setup.options.trim_caches(_MAX_CACHED_QUESTIONS)
        replies: dict[int, Reply | ErrorReply] = {}
        for index, value in enumerate(values):
            try:
                valid[index] = self._prepare(value)
            except (ValueError, InputError) as error:
                replies[index] = build_error_reply(value, error)
        if valid:
            records = [record for _, record in valid.values()]
            fits, rows = setup.predictor.fits(records), list[dict[str, Any]]()
            decisions = select_actions(setup, records, fits, _NO_EXPLORATION, self._random, False)
            for index, decision, fit in zip(valid, decisions, fits, strict=True):
                request, record = valid[index]
                replies[index] = build_reply(setup, request, record, decision, fit)
                if self._log is not None:
                    rows += build_rows(setup, request, record, decision)
            if self._log is not None:
                self._log.append(rows)
        return [replies[index] for index in range(len(values))]

    def _prepare(self, value: Any) -> tuple[DecisionRequest, Record]:
        options = self._setup.options
        request = parse_request(value, options.default_choice)
        fields = build_request_fields(request, request.id or secrets.token_hex(8), "", options)
        record = options.build_record(fields, request.state, request.structured)
        self._setup.predictor.check([record])
        return request, record
