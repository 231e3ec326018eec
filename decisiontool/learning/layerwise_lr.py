"""Groups a backbone's parameters by layer, so that each layer can have its own learning rate."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence

from torch import nn

from decisiontool.learning.head import ParameterGroup

_EMBEDDINGS = -1


def group_by_depth(named: Iterable[tuple[str, nn.Parameter]]) -> list[ParameterGroup]:
    """Return a group for each numbered layer, and one below them for the embeddings.

    All other parameters, such as those of a final norm, form one group without a depth.
    """
    layers: defaultdict[int | None, list[nn.Parameter]] = defaultdict(list)
    for name, parameter in named:
        numbered = re.search(r"\.(\d+)\.", name)
        fallback = _EMBEDDINGS if re.search(r"embed|\bw[tp]e\b", name) else None
        layers[int(numbered[1]) if numbered else fallback].append(parameter)
    from_top = sorted((number for number in layers if number is not None), reverse=True)
    return [
        ParameterGroup(parameters, depth=None if number is None else from_top.index(number))
        for number, parameters in layers.items()
    ]


def compute_layer_rate(group: ParameterGroup, layer_rates: Sequence[float] | None) -> float:
    """Return the group's rate. `layer_rates` starts at the top, and unlisted layers get 0."""
    if layer_rates is None or group.depth is None:
        return group.rate
    return group.rate * layer_rates[group.depth] if group.depth < len(layer_rates) else 0.0
