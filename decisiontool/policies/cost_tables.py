"""Parses `--costs` and `--prices`, each of which is a list of pairs, a TOML file or a table."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from decisiontool import profiles
from decisiontool.errors import InputError
from decisiontool.policies.fit_targets import CostsInput
from decisiontool.policies.policy_versions import OptionNames
from decisiontool.routing import rule_io
from decisiontool_runtime.routing.rules import Costs, Rules


def parse_costs(spec: CostsInput, names: OptionNames) -> Costs:
    """Parse `--costs`, and refer to each option in it by its id."""
    origin, table = _read_table(spec, "costs", "wrong=10,defer=1")
    ids = {option for options in names.known.values() for option in options}
    rules = Rules(costs=profiles.validate(Costs, table, origin))
    costs = rule_io.rename_options(rules, names.to_id).costs
    return rule_io.resolve_cost_names(costs or Costs(), list(ids), origin)


def parse_prices(spec: CostsInput | None, base: Rules, names: OptionNames) -> dict[str, float]:
    """Return each option's price by its id. Without `spec`, those of `base` are kept."""
    if spec is None:
        if not base.prices:
            raise InputError("--max-spend needs --prices, such as --prices small=0.3,large=5.")
        return base.prices
    origin, table = _read_table(spec, "prices", "small=0.3,large=5")
    rules = rule_io.rename_options(rule_io.parse_rules({"prices": table}, origin), names.to_id)
    return rule_io.resolve_option_names(rules, names.known, origin).prices


def _read_table(spec: CostsInput, name: str, example: str) -> tuple[str, dict[str, Any]]:
    """Return the table, after the flag or the file that it came from."""
    origin, table = f"--{name}", spec
    # A long list is no valid file name, and `Path.is_file` would raise on it.
    if isinstance(spec, str) and "=" in spec and not os.path.isfile(spec):  # noqa: PTH113
        try:
            pairs = (pair.rsplit("=", 1) for pair in spec.split(","))
            table = {key.strip(): float(value) for key, value in pairs}
        except ValueError:
            raise InputError(f"{origin} takes {example} or a file, not {spec!r}.") from None
    if not isinstance(table, Mapping):
        origin, table = str(table), profiles.read_toml(Path(table))
    return origin, dict(table[name] if isinstance(table.get(name), dict) else table)
