"""The head, the policy and the options of a running `decide`, which follow every change."""

from copy import copy
from dataclasses import replace

from decisiontool.context import Context, begin_read, caution, note
from decisiontool.evaluation.labelled import channel_validation
from decisiontool.events import Progress
from decisiontool.learning.predictor import Predictor
from decisiontool.logs.option_catalog import OptionCatalog
from decisiontool.runs import heads, policy_lookup, run_lookup
from decisiontool.runs.run_lookup import HeadRef
from decisiontool_store import logs
from decisiontool_store.feature_cache import FeatureLru
from decisiontool_store.serving import promotions
from decisiontool_store.serving.policies import Policy
from decisiontool_store.tracking.runs import Run

_FEATURE_BYTES = 8 << 20


class LiveModel:
    run: Run | None
    """None for an untrained head that has no run yet."""
    head_ref: HeadRef
    predictor: Predictor
    policy: Policy
    catalog: OptionCatalog

    def __init__(
        self,
        context: Context,
        log: str,
        head: str | None,
        policy: str | int | None,
        profile: str | None,
        explores: bool,
    ) -> None:
        """Only the head and the policy that aren't named, or are named `live`, ever change."""
        self._context, self._log, self._profile, self._explores = context, log, profile, explores
        self._head = head or (run_lookup.START if profile else run_lookup.LIVE)
        self._policy = run_lookup.LIVE if policy is None else policy
        self._loaded: str | None = None
        self._recent = FeatureLru(_FEATURE_BYTES)
        self._stamp = promotions.read_change_stamp(context.path)
        self._read()

    @property
    def name(self) -> str:
        return self.run.name if self.run else run_lookup.START

    @property
    def is_policy_compatible(self) -> bool:
        return policy_lookup.is_compatible(self.policy, self.run)

    def refresh(self) -> None:
        """It waits for the store only after a switch, so that no later request escapes one."""
        if (stamp := promotions.read_change_stamp(self._context.path)) != self._stamp:
            before = (self._loaded, self.policy.version)
            self._read()
            self._stamp = stamp
            if before != (self._loaded, self.policy.version):
                note(
                    self._context,
                    f"Now {self.name} decides, under {policy_lookup.describe_policy(self.policy)}.",
                )

    def _read(self) -> None:
        context = self._context
        named = self._policy != run_lookup.LIVE
        with begin_read(context, drain=False) as db:
            log = logs.find_by_name(db, self._log)
            run = run_lookup.find_run(db, log, self._head)
            head = heads.resolve_head(context, log, run, self._profile)
            stored = run_lookup.find_stored_run(db, log, head)
            policy = policy_lookup.find_policy(db, log, self._policy, stored)
            if named and self._loaded is None:
                policy_lookup.require_compatible(db, policy, stored)
            owner = policy_lookup.get_head_name(db, policy.run_id)
            self.catalog = OptionCatalog.load(db, log.log_id if log else None)
        if named:
            self._policy = policy.version
        if named and self._loaded is None:
            rules = policy_lookup.parse_rules(policy)
            channel_validation.check_conditions(context, log, rules, stored)
        key = run.run_id if run else run_lookup.START
        if run is not None and self._head != run_lookup.LIVE:
            self._head = run.run_id
        if key != self._loaded:
            own = replace(heads.make_resources(_without_bars(context)), recent=self._recent)
            self.predictor = heads.load_predictor(context, head, log, own=own)
            self._loaded = key
        self.run, self.head_ref, self.policy = stored, head, policy
        if not self.is_policy_compatible:
            caution(
                context,
                f"The {policy_lookup.describe_policy(policy)} belongs to {owner}, so {self.name} defers "
                "every case. Name a policy for it with --policy; policy 1 has no rules.",
                "incompatible_policy",
            )
        elif self._explores and policy_lookup.parse_rules(policy).max_risk is not None:
            caution(
                context,
                "The policy's promise covers top options, and not explored ones.",
                "exploration_outside_guarantee",
            )


def _without_bars(context: Context) -> Context:
    """A bar for each batch would only get between the replies."""
    quiet = copy(context)
    quiet.on_event = lambda event: None if isinstance(event, Progress) else context.on_event(event)
    return quiet
