"""Defines which language model a cascade asks, and reads that from flags and profiles."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, TypeAlias
from urllib.parse import urlsplit

from pydantic import Field

from decisiontool import profiles
from decisiontool.errors import InputError
from decisiontool_runtime.settings import Settings

LlmFunction: TypeAlias = Callable[..., Any]
"""Takes a state and the options' names, and returns one of the names."""

_TOKENS_PER_PRICE = 1e6
_Price = Annotated[float, Field(ge=0)]


class LlmSettings(Settings):
    """The `[llm]` table. docs/reference/settings.md is generated from its keys' docstrings."""

    url: str | None = None
    """The base URL of an OpenAI-compatible API, which usually ends in `/v1`."""
    model: Annotated[str, Field(min_length=1, max_length=200)] | None = None
    """The model's name at that URL."""
    prompt: str | None = None
    """Your own instructions. The question, the options and the reply's format are added to them."""
    price: Annotated[list[_Price], Field(min_length=2, max_length=2)] | None = None
    """The dollars that a million input tokens and a million output tokens cost."""
    budget: float | None = Field(default=None, ge=0)
    """The most dollars that all of a log's processes may spend in a UTC day. It needs `price`."""
    timeout: float = Field(default=30.0, gt=0, le=3600)
    """The seconds that one call may take."""
    check_share: float = Field(default=0.05, ge=0, le=1)
    """The random share of the head's own cases that goes to the model too."""
    concurrency: int | None = Field(default=None, ge=1, le=1000)
    """The number of calls that one process makes at a time. If it is unset, `decide` makes 8, and
    a server starts each call at once."""
    api_key_env: str = "OPENAI_API_KEY"
    """The environment variable that holds the API key."""
    parameters: dict[str, Any] = Field(default_factory=dict)
    """Further keys for the body of each call, such as `reasoning_effort` or `max_tokens`."""

    def compute_cost(self, input_tokens: float, output_tokens: float) -> float | None:
        if self.price is None:
            return None
        return (self.price[0] * input_tokens + self.price[1] * output_tokens) / _TOKENS_PER_PRICE


@dataclass(frozen=True)
class LlmConfig:
    """What the user gave beside a profile."""

    overrides: Mapping[str, Any] = field(default_factory=dict)
    """Keys of `LlmSettings`. A value of None wasn't given."""
    function: LlmFunction | None = None

    def resolve(self, table: Mapping[str, Any]) -> LlmSettings | None:
        """Merge this over a profile's `[llm]` table. None means that no model is named."""
        given = {key: value for key, value in self.overrides.items() if value is not None}
        if isinstance(given.get("price"), tuple):
            given["price"] = list(given["price"])
        if isinstance(given.get("prompt"), Path):
            given["prompt"] = read_prompt(given["prompt"])
        if self.function is not None:
            if not callable(self.function) or "url" in given:
                raise InputError("llm takes a function, and can't be combined with llm_url.")
            given = {"model": getattr(self.function, "__name__", "function")} | given
        elif not (given or table):
            return None
        origin = "The language model's settings"
        settings = profiles.validate(LlmSettings, {**table, **given}, origin, "llm")
        if self.function is None:
            if settings.url is None or settings.model is None:
                raise InputError(
                    "A language model needs both --llm-url and --llm-model, or `url` and `model` "
                    "in a profile's [llm] table."
                )
            _check_url(settings.url)
        if settings.budget is not None and settings.price is None:
            raise InputError("--llm-budget counts dollars, so it needs --llm-price.")
        return settings


def read_prompt(path: Path) -> str:
    try:
        return path.expanduser().read_text(encoding="utf-8-sig")
    except (OSError, ValueError) as error:
        raise InputError(f"The prompt {path} can't be read as UTF-8 text: {error}.") from None


def _check_url(url: str) -> None:
    """Raise `InputError` without quoting the URL, which may hold a secret."""
    try:
        parts = urlsplit(url)
        is_valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        is_valid = False
    if not is_valid:
        raise InputError("--llm-url needs a base URL, such as http://127.0.0.1:8080/v1.")
    if parts.username or parts.password or parts.query:
        raise InputError(
            "--llm-url can't hold a password or a query. Put the key in OPENAI_API_KEY."
        )
    if parts.path.rstrip("/").endswith("/chat/completions"):
        raise InputError("--llm-url needs the base URL. Leave out /chat/completions.")
