"""The probes that a frozen `pair` head learns: a linear correction of each claim's verdicts."""

from collections import Counter
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from decisiontool_runtime.heads.pair import PROBE_BIAS_GAIN, PROBE_GAIN
from decisiontool_runtime.schema.stored_options import hash_content

_MIN_CASES = 10
"""Claims with fewer training pairs than this all share the probe in slot 0."""


class ClaimProbes(nn.Module):
    """One linear probe per claim. Probes start at zero, and training one changes no other."""

    centres: Tensor

    def __init__(self, size: int, claims: Sequence[str] = ()) -> None:
        """Make zeroed probes. `claims` holds hashes, since a claim may contain a user's text."""
        super().__init__()
        self.slots = {claim: slot for slot, claim in enumerate(claims, 1)}
        self.weights = nn.Parameter(torch.zeros(len(claims) + 1, 3, size))
        self.levels = nn.Parameter(torch.zeros(len(claims) + 1, 4))
        """A bias for each verdict, and the log of a scale for all three."""
        self.register_buffer("centres", torch.zeros(len(claims) + 1, size))

    def find_slots(self, claims: Sequence[str]) -> Tensor:
        return torch.tensor([self.slots.get(hash_content(claim), 0) for claim in claims])

    def with_new_claims(self, claims: Sequence[str], features: Tensor) -> "ClaimProbes":
        """Return a copy with a new probe for each claim that is common among these pairs.

        A new probe starts as a copy of the shared one. Untrained probes are centred on `features`.
        """
        counts = Counter(map(hash_content, claims))
        new = [c for c in sorted(counts) if counts[c] >= _MIN_CASES and c not in self.slots]
        probes = ClaimProbes(self.centres.shape[1], [*self.slots, *new])
        for name, old in self.state_dict().items():
            probes.state_dict()[name].copy_(torch.cat([old, old[[0] * len(new)]]))
        slots = probes.find_slots(claims)
        for slot in slots.unique().tolist():
            if not probes.weights[slot].any():
                probes.centres[slot] = features[slots == slot].mean(dim=0)
        return probes

    def forward(self, verdicts: Tensor, features: Tensor, slots: Tensor) -> Tensor:
        # A transformer's features share one large direction, which centring removes.
        unit = nn.functional.normalize(features - self.centres[slots], dim=1)
        levels, weights = self.levels.index_select(0, slots), self.weights.index_select(0, slots)
        learned = (
            PROBE_GAIN * (weights * unit[:, None]).sum(dim=2) + PROBE_BIAS_GAIN * levels[:, :3]
        )
        return verdicts * (PROBE_BIAS_GAIN * levels[:, 3:]).exp() + learned
