"""The head, the policy and the options of a running `decide`, which follow every change."""

from copy import copy
from dataclasses import replace
from typing import TYPE_CHECKING

from decisiontool.events import Progress
from decisiontool.profiles import Profile
from decisiontool.workflows import channels, heads, naming, standing
from decisiontool.workflows.catalogue import Catalogue
from decisiontool.workflows.context import Context, caution, note, reading
from decisiontool_store import logs, promotions
from decisiontool_store.features import Recent
from decisiontool_store.policies import Policy
from decisiontool_store.runs import Run

if TYPE_CHECKING:
    from decisiontool.learning.head import AnyHead

_FEATURE_BYTES = 8 << 20


class Acting:
    run: Run | None
    """None for an untrained head that has no run yet."""
    start: Profile | None
    head: "AnyHead"
    policy: Policy
    catalogue: Catalogue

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
        self._head = head or (naming.START if profile else naming.LIVE)
        self._policy = naming.LIVE if policy is None else policy
        self._loaded: str | None = None
        self._recent = Recent(_FEATURE_BYTES)
        self._stamp = promotions.stamp(context.path)
        self._read()

    @property
    def name(self) -> str:
        return self.run.name if self.run else naming.START

    @property
    def suited(self) -> bool:
        return standing.suits(self.policy, self.run)

    def refresh(self) -> None:
        """It waits for the store only after a switch, so that no later request escapes one."""
        if (stamp := promotions.stamp(self._context.path)) != self._stamp:
            before = (self._loaded, self.policy.version)
            self._read()
            self._stamp = stamp
            if before != (self._loaded, self.policy.version):
                note(
                    self._context, f"Now {self.name} decides, under {standing.title(self.policy)}."
                )

    def _read(self) -> None:
        context = self._context
        with reading(context, drain=False) as db:
            log = logs.named(db, self._log)
            run = naming.find(db, log, self._head)
            policy = promotions.live_policy(db, log.log_id if log else None)
            owner = standing.head_name(db, policy.run_id)
            self.catalogue = Catalogue.of(db, log.log_id if log else None)
        start = heads.start_profile(context, log, run, self._profile)
        key = run.run_id if run else naming.START
        stand_in = heads.existing_start(context, log, start) if log and start else None
        if self._policy != naming.LIVE:
            with reading(context, drain=False) as db:
                policy = standing.find(db, log, self._policy, run or stand_in)
                if self._loaded is None:
                    standing.require_suits(db, policy, run or stand_in)
                owner, self._policy = standing.head_name(db, policy.run_id), policy.version
            if self._loaded is None:
                channels.vet(context, log, standing.rules_of(policy), run or stand_in)
        if run is not None and self._head != naming.LIVE:
            self._head = run.run_id
        if key != self._loaded:
            own = replace(heads.resources(_without_bars(context)), recent=self._recent)
            self.head = heads.load_or_start(context, run or start, own=own, log=log)
            self._loaded = key
        self.run, self.start, self.policy = run or stand_in, start, policy
        if not self.suited:
            caution(
                context,
                f"The {standing.title(policy)} belongs to {owner}, so {self.name} defers "
                "every case. Name a policy for it with --policy; policy 1 has no rules.",
            )
        elif self._explores and standing.rules_of(policy).max_risk is not None:
            caution(context, "The policy's promise covers top options, and not explored ones.")


def _without_bars(context: Context) -> Context:
    """A bar for each batch would only get between the replies."""
    quiet = copy(context)
    quiet.on_event = lambda event: None if isinstance(event, Progress) else context.on_event(event)
    return quiet
