"""Defines the base class of every table in a profile or a policy."""

from collections.abc import Mapping
from typing import Any, ClassVar

from pydantic import BaseModel, ConfigDict


class Settings(BaseModel):
    """The base of every table in a profile. Unknown keys and wrong types are refused."""

    model_config = ConfigDict(extra="forbid", frozen=True, strict=True, allow_inf_nan=False)

    legacy_defaults: ClassVar[Mapping[str, Any]] = {}
    """The values of newer keys for a head that was saved before those keys existed."""

    @classmethod
    def upgrade(cls, saved: Mapping[str, Any]) -> dict[str, Any]:
        """Fill in the keys that an older saved head lacks, so that it answers as it did then."""
        return {**cls.legacy_defaults, **saved}
