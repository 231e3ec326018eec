"""What a frozen `pair` head learns: for each claim, a linear correction of its three verdicts."""

from collections import Counter
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from decisiontool_store.content import hash_content

_MIN_CASES = 10
"""A claim that training meets less often shares one probe with all the other rare ones."""

# Steps that move a weight enough would move these two numbers too slowly.
_GAIN, _BIAS_GAIN = 3.0, 5.0


class ClaimProbes(nn.Module):
    """Every probe starts at zero, and learning one claim changes the answer to no other."""

    centres: Tensor

    def __init__(self, size: int, claims: Sequence[str] = ()) -> None:
        """`claims` are digests, since a claim may be part of a user's text."""
        super().__init__()
        self.slots = {claim: slot for slot, claim in enumerate(claims, 1)}
        self.weights = nn.Parameter(torch.zeros(len(claims) + 1, 3, size))
        self.levels = nn.Parameter(torch.zeros(len(claims) + 1, 4))
        """A bias for each verdict, and the log of a scale for all three."""
        self.register_buffer("centres", torch.zeros(len(claims) + 1, size))

    def find_slots(self, claims: Sequence[str]) -> Tensor:
        return torch.tensor([self.slots.get(hash_content(claim), 0) for claim in claims])

    def with_new_claims(self, claims: Sequence[str], features: Tensor) -> "ClaimProbes":
        """With a probe for each claim that is common among these pairs."""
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
        # A transformer's features share one large direction, which would drown the rest.
        own = nn.functional.normalize(features - self.centres[slots], dim=1)
        levels, weights = (each.index_select(0, slots) for each in (self.levels, self.weights))
        learned = _GAIN * (weights * own[:, None]).sum(dim=2) + _BIAS_GAIN * levels[:, :3]
        return verdicts * (_BIAS_GAIN * levels[:, 3:]).exp() + learned
