import torch

from decisiontool.learning.head import ParameterGroup
from decisiontool.learning.trainer.optimiser import AdamW


def test_the_optimiser_steps_as_torchs_class_does():
    torch.manual_seed(0)
    starts, rates = [torch.randn(3, 4), torch.randn(5)], [1.0, 0.1]
    ours, theirs = ([torch.nn.Parameter(start.clone()) for start in starts] for _ in range(2))
    optimiser = AdamW([ParameterGroup([p], rate) for p, rate in zip(ours, rates, strict=True)], 0.1)
    groups = [{"params": [p], "lr": 0.05 * rate} for p, rate in zip(theirs, rates, strict=True)]
    reference = torch.optim.AdamW(groups, weight_decay=0.1)
    for step in range(8):
        for a, b in list(zip(ours, theirs, strict=True))[: 1 + step % 2]:  # One is often unused.
            a.grad = torch.randn_like(a)
            b.grad = a.grad.clone()
        optimiser.step(0.05)
        reference.step()
        optimiser.zero_grad()
        reference.zero_grad()
    torch.testing.assert_close(ours, theirs)


def test_a_restored_optimiser_takes_the_same_next_step():
    first, second = (
        AdamW([ParameterGroup([torch.nn.Parameter(torch.randn(3)) for _ in range(2)])], 0.1)
        for _ in range(2)
    )
    first.parameters[0].grad = torch.ones(3)
    first.step(0.05)
    state = first.capture_state()
    moments = {"moments.0.exp_avg", "moments.0.exp_avg_sq", "moments.0.step"}
    assert set(state) == {"weights.0", "weights.1", *moments}  # Stored snapshots use these names.
    second.restore_state(state)
    for optimiser in (first, second):
        for parameter in optimiser.parameters:
            parameter.grad = torch.arange(3.0)
        optimiser.step(0.05)
    torch.testing.assert_close(first.parameters, second.parameters, rtol=0, atol=0)
