"""Implements AdamW on top of torch's functional form."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw

from decisiontool.learning.head import ParameterGroup


class AdamW:
    """An optimiser that takes the same steps as `torch.optim.AdamW` with its default betas.

    torch's class isn't used because creating one imports `torch._dynamo`, which adds about a second
    to every training command that otherwise needs no compiler.
    """

    def __init__(self, groups: Sequence[ParameterGroup], weight_decay: float) -> None:
        self._groups, self._weight_decay = groups, weight_decay
        self.parameters = [parameter for group in groups for parameter in group.parameters]
        self._moments: dict[nn.Parameter, dict[str, Tensor]] = {}
        self.param_groups: list[dict[str, Any]] = [{"params": self.parameters}]
        """The only attribute of an optimiser that `GradScaler` reads."""

    @torch.no_grad()
    def step(self, learning_rate: float) -> None:
        """Update each parameter that has a gradient, at `learning_rate` times its group's rate."""
        for group in self._groups:
            if not (active := [p for p in group.parameters if p.grad is not None]):
                continue
            states = list(map(self._get_moments, active))
            adamw(
                list(active),
                [p.grad for p in active if p.grad is not None],
                [state["exp_avg"] for state in states],
                [state["exp_avg_sq"] for state in states],
                [],
                [state["step"] for state in states],
                fused=active[0].device.type in ("cpu", "cuda"),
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

    def _get_moments(self, parameter: nn.Parameter) -> dict[str, Tensor]:
        if parameter not in self._moments:
            zeros = {name: torch.zeros_like(parameter) for name in ("exp_avg", "exp_avg_sq")}
            self._moments[parameter] = zeros | {"step": torch.zeros((), device=parameter.device)}
        return self._moments[parameter]

    def capture_state(self) -> dict[str, Tensor]:
        """Return the weights and their moments, under the names that snapshots store."""
        tensors: dict[str, Tensor] = {}
        for i, parameter in enumerate(self.parameters):
            tensors[f"weights.{i}"] = parameter
            tensors |= {f"moments.{i}.{k}": v for k, v in self._moments.get(parameter, {}).items()}
        return tensors

    def restore_state(self, tensors: dict[str, Tensor]) -> None:
        for i, parameter in enumerate(self.parameters):
            parameter.data.copy_(tensors[f"weights.{i}"])
            if f"moments.{i}.step" in tensors:
                for name, moment in self._get_moments(parameter).items():
                    moment.copy_(tensors[f"moments.{i}.{name}"])
