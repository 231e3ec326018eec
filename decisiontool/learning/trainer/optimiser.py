"""AdamW through torch's functional form. Its class imports the compiler, which takes a second."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw

from decisiontool.learning.head import ParameterGroup


class AdamW:
    def __init__(self, groups: Sequence[ParameterGroup], weight_decay: float) -> None:
        self._groups, self._weight_decay = groups, weight_decay
        self.parameters = [parameter for group in groups for parameter in group.parameters]
        self.moments: dict[nn.Parameter, dict[str, Tensor]] = {}
        self.param_groups: list[dict[str, Any]] = [{"params": self.parameters}]
        """All that a GradScaler asks of an optimiser."""

    @torch.no_grad()
    def step(self, learning_rate: float) -> None:
        for group in self._groups:
            if not (moving := [p for p in group.parameters if p.grad is not None]):
                continue
            own = list(map(self._moments_of, moving))
            adamw(
                list(moving),
                [p.grad for p in moving if p.grad is not None],
                [each["exp_avg"] for each in own],
                [each["exp_avg_sq"] for each in own],
                [],
                [each["step"] for each in own],
                fused=moving[0].device.type in ("cpu", "cuda"),
                amsgrad=False,
                beta1=0.9,
                beta2=0.999,
                lr=group.rate * learning_rate,
                weight_decay=self._weight_decay,
                eps=1e-8,
                maximize=False,
            )

    def zero_grad(self) -> None:
        for parameter in self.parameters:
            parameter.grad = None

    def _moments_of(self, parameter: nn.Parameter) -> dict[str, Tensor]:
        if parameter not in self.moments:
            zeros = {name: torch.zeros_like(parameter) for name in ("exp_avg", "exp_avg_sq")}
            self.moments[parameter] = zeros | {"step": torch.zeros((), device=parameter.device)}
        return self.moments[parameter]
