"""Finds the pretrained model that a head's settings name, and pins the settings to that model."""

from typing import TypeVar

from decisiontool.events import OnEvent
from decisiontool.learning.backbones import Backbone, find_backbone
from decisiontool.profiles import Settings


class PretrainedSettings(Settings):
    backbone: str
    """A model on the Hugging Face Hub, or a folder."""
    revision: str | None = None
    """A Hub commit or branch. A saved head pins the commit that it was made with."""


S = TypeVar("S", bound=PretrainedSettings)


def pin_backbone(settings: S, on_event: OnEvent) -> tuple[S, Backbone]:
    """Return the settings with the backbone's exact name and revision, and the backbone."""
    backbone = find_backbone(settings.backbone, settings.revision, on_event)
    pinned = {"backbone": backbone.name, "revision": backbone.revision}
    return settings.model_copy(update=pinned), backbone
