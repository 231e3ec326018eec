"""Loads and creates heads for answering. Only a head that needs torch imports it.

The runtime computes the frozen `encoder` and `pair` heads and every wrapper. Any other head is
loaded with torch, and takes its place among them.
"""

import json
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from decisiontool.learning import head_files
from decisiontool.learning.encoders.embedder import create_head_embedders
from decisiontool.learning.encoders.pair_model import create_pair_encoder
from decisiontool.learning.encoders.settings import EncoderSettings, PairSettings
from decisiontool.learning.resources import Resources
from decisiontool.profiles import Profile, Settings, split_head_settings
from decisiontool_runtime.heads import loading, pair
from decisiontool_runtime.heads.by_type import ByTypeScorer
from decisiontool_runtime.heads.encoder import EncoderScorer, EncoderWeights
from decisiontool_runtime.heads.loading import SavedHead
from decisiontool_runtime.heads.scorer import Scorer
from decisiontool_runtime.heads.wrapper_settings import INNER, ByTypeSettings


def load_scorer(folder: Path, resources: Resources) -> Scorer:
    """Load a saved head. Raise ModelError if it is missing, damaged or too new."""
    return loading.load_scorer(folder, partial(load_leaf, resources=resources))


def load_leaf(saved: SavedHead, resources: Resources) -> Scorer:
    """Load a head that wraps no other."""
    values = head_files.add_legacy_defaults(saved.type, saved.settings)
    if not saved.has_weights:
        return create_scorer(saved.type, values, f"[head.{saved.folder.name}]", resources)
    origin = str(saved.folder / loading.HEAD_MANIFEST)
    settings = head_files.validate_head_settings(saved.type, values, origin)
    if scorer := _build_frozen_scorer(settings, saved.folder, resources):
        return scorer
    from decisiontool.learning.torch_scorer import TorchScorer
    from decisiontool.learning.wrappers import storage

    return TorchScorer(storage.load_head(saved.folder, resources))


def create_scorer(
    name: str, values: Mapping[str, Any], origin: str, resources: Resources
) -> Scorer:
    """Make an untrained head from a `[head]` table, with any heads for other question types."""
    settings = head_files.validate_new_head(name, values, origin)
    table, others = split_head_settings(values, origin)
    if (scorer := _build_frozen_scorer(settings, None, resources)) is None:
        from decisiontool.learning.torch_scorer import TorchScorer
        from decisiontool.learning.wrappers.by_type import create_seeded_head

        scorer = TorchScorer(create_seeded_head(name, table, origin, resources))

    def create_other(key: str) -> Scorer:
        other = others[key]
        return create_scorer(other.type, other.head_settings, f"[head.{key}]", resources)

    return ByTypeScorer(scorer, ByTypeSettings(others=others), create_other) if others else scorer


def save_untrained_head(
    profile: Profile, folder: Path, resources: Resources, seed: int = 0
) -> None:
    """Write the profile's untrained head into `folder`, with its models and engines pinned."""
    name, values, origin = profile.head_type, profile.head_settings, profile.origin
    settings = head_files.validate_new_head(name, values, origin)
    if not isinstance(settings, EncoderSettings) or settings.lora:
        from decisiontool.learning.wrappers import by_type, storage

        storage.save_head(by_type.create_seeded_head(name, values, origin, resources, seed), folder)
        return
    pinned, embedders = create_head_embedders(settings, resources)
    weights = _create_weights(pinned, sum(embedder.size for embedder in embedders))

    def save_encoder(target: Path) -> None:
        with head_files.draft_folder(target) as draft:
            head_files.write_manifest(draft, name, pinned)
            weights.save(draft)

    if not (others := split_head_settings(values, origin)[1]):
        save_encoder(folder)
        return
    routes = head_files.pin_tables(ByTypeSettings(others=others), resources.on_event)
    with head_files.draft_folder(folder) as draft:
        head_files.write_manifest(draft, ByTypeScorer.name, routes)
        save_encoder(draft / INNER)


def _build_frozen_scorer(
    settings: Settings, folder: Path | None, resources: Resources
) -> Scorer | None:
    """Return the head in `folder`, or an untrained one. The result is None if it needs torch."""
    if isinstance(settings, EncoderSettings) and not settings.lora:
        _, embedders = create_head_embedders(settings, resources)
        size = sum(embedder.size for embedder in embedders)
        weights = EncoderWeights.load(folder, size) if folder else _create_weights(settings, size)
        encoders = [embedder.build_encoder(resources) for embedder in embedders]
        return EncoderScorer(encoders, weights, settings.overlong, settings.label_cosine)
    if not isinstance(settings, PairSettings) or not settings.can_use_onnx:
        return None
    if folder and json.loads((folder / pair.MANIFEST_FILE).read_bytes())["channels"]:
        return None
    if (encoder := create_pair_encoder(settings, resources)[2]) is None:
        return None
    probes = pair.ProbeWeights.load(folder) if folder else None
    return pair.PairScorer(encoder, probes, settings.overlong)


def _create_weights(settings: EncoderSettings, size: int) -> EncoderWeights:
    return EncoderWeights.create(size, settings.scale, projects=settings.projection_rate > 0)
