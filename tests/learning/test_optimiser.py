import torch

from decisiontool.learning.head import ParameterGroup
from decisiontool.learning.trainer.optimiser import AdamW


def test_the_optimiser_steps_as_torchs_class_does():
    torch.manual_seed(0)
    starts, rates = [torch.randn(3, 4), torch.randn(5)], [1.0, 0.1]
    ours, theirs = ([torch.nn.Parameter(each.clone()) for each in starts] for _ in range(2))
    own = AdamW([ParameterGroup([p], rate) for p, rate in zip(ours, rates, strict=True)], 0.1)
    groups = [{"params": [p], "lr": 0.05 * rate} for p, rate in zip(theirs, rates, strict=True)]
    reference = torch.optim.AdamW(groups, weight_decay=0.1)
    for step in range(8):
        for a, b in list(zip(ours, theirs, strict=True))[: 1 + step % 2]:  # One is often unused.
            a.grad = torch.randn_like(a)
            b.grad = a.grad.clone()
        own.step(0.05)
        reference.step()
        own.zero_grad()
        reference.zero_grad()
    torch.testing.assert_close(ours, theirs)
