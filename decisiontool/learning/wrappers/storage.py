"""Saves and loads the trainable form of a head."""

from pathlib import Path

from decisiontool import registry
from decisiontool.learning import head_files
from decisiontool.learning.head import AnyHead
from decisiontool.learning.resources import Resources
from decisiontool_runtime.heads.loading import HEAD_MANIFEST, read_manifest, report_damage


def save_head(head: AnyHead, folder: Path) -> None:
    """Save the head. An earlier head in `folder` is deleted only once this one is complete."""
    with head_files.draft_folder(folder) as draft:
        head.save(draft)
        head_files.write_manifest(draft, head.name, head.settings, head.calibration_status)


def load_head(folder: Path, resources: Resources) -> AnyHead:
    """Return the saved head. Raise ModelError if it is missing, damaged or too new."""
    saved, origin = read_manifest(folder), str(folder / HEAD_MANIFEST)
    with report_damage(folder):
        values = head_files.add_legacy_defaults(saved.type, saved.settings)
        settings = head_files.validate_head_settings(saved.type, values, origin)
        head_type: type[AnyHead] = registry.load("head", saved.type)
        return head_type.load(settings, folder, resources)
