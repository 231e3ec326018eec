"""`data list` and `data prepare`: the known sources, and a mixture of them as one data set."""

import hashlib
import json
import os
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from decisiontool import provenance, registry
from decisiontool.context import Context, caution, get_unpacked_folder, note
from decisiontool.data import files, json_values, media_files
from decisiontool.data.datasets import decontamination, locations, manifests, mixtures
from decisiontool.data.datasets.labelled_rows import ExampleSerialiser
from decisiontool.data.datasets.mixtures import Mixture, MixtureRecord, MixtureSource
from decisiontool.data.sources import Dataset, Source
from decisiontool.errors import InputError
from decisiontool.events import Progress
from decisiontool.schema.records import DEFAULT_QUESTION

PARTITION_ORDER = ("train", "development", "calibration", "test")

_MAX_FILES_LISTED = 50
_TOKENIZER_BATCH_SIZE = 64


@dataclass(frozen=True)
class SourceSummary:
    name: str
    description: str
    licence: str
    credit: str
    url: str
    hub: str | None
    path: str | None
    """Where it is on this machine, if it is."""


@dataclass(frozen=True)
class MixtureSourceSummary:
    name: str
    licence: str
    records: dict[str, int]
    """By partition."""
    excluded: dict[str, int]
    """By reason."""


@dataclass(frozen=True)
class PrepareResult:
    path: str
    manifest_sha256: str
    created: bool
    """False when the folder already held exactly this."""
    records: dict[str, int]
    sources: list[MixtureSourceSummary]


def list_sources(context: Context, /) -> list[SourceSummary]:
    """List the data sets that can be used by name. Nothing is downloaded."""
    known: dict[str, Source] = registry.load_all("source")
    shown = {"description", "licence", "credit", "url", "hub"}
    paths = {
        name: locations.find_source_folder(name, source.recipe) for name, source in known.items()
    }
    return [
        SourceSummary(
            name, path=str(paths[name] or "") or None, **own.recipe.model_dump(include=shown)
        )
        for name, own in known.items()
    ]


def prepare_data(
    context: Context, /, mixture: str | Path, output: str | Path | None = None
) -> PrepareResult:
    """Write the four partitions of a mixture, and its manifest, to a folder."""
    path = Path(mixture).expanduser()
    plan, base = Mixture.read(path), path.parent
    target = Path(output).expanduser() if output is not None else path.with_suffix("")
    earlier = target.is_dir() and manifests.read_verified(target)
    if not earlier and target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise InputError(f"{target} already exists. Name a new folder with --output.")
    excluded = [base / Path(name).expanduser() for name in plan.exclude]
    frozen, loaded = decontamination.read_benchmark_hashes(excluded), _loaded(context, plan, base)
    members = {
        name: mixtures.build_mixture_records(name, data, own, plan.seed)
        for name, (own, data) in loaded.items()
    }
    every = [member for own in members.values() for member in own]
    mixtures.assign_partitions(every, plan, frozen)
    mixtures.exclude_overlong(every, plan, _counter(context, plan, base))
    for name, (own, data) in loaded.items():
        caps = data.source.recipe.most_groups | plan.most_groups | own.most_groups
        mixtures.cap_groups(members[name], caps, plan.seed)
    copies = media_files.MediaCopier(f"{manifests.MEDIA_FOLDER}/")
    languages = {
        name: own.language or d.source.recipe.language for name, (own, d) in loaded.items()
    }
    lines = {
        p: _lines(mixtures.iter_partition(every, p), languages, copies) for p in PARTITION_ORDER
    }
    if not any(lines.values()):
        raise InputError(f"Every record of {path} is excluded, so there is nothing to write.")
    about = {
        "kind": manifests.MANIFEST_KIND,
        "format": manifests.MANIFEST_VERSION,
        "settings": plan.model_dump(exclude={"source"}),
        "option_order": "as each source gives it",
        "frozen_benchmarks": {each.name: media_files.hash_file(each) for each in excluded},
        "partitions": {p: _partition(p, own) for p, own in lines.items() if own},
        "sources": _sources(loaded, members),
    }
    text = (json.dumps(about, indent=2, ensure_ascii=False) + "\n").encode()
    if earlier and earlier != json.loads(text):
        raise InputError(
            f"{target} holds other prepared data. Remove it, or name another --output."
        )
    if not earlier:
        with files.create_folder_atomically(target) as draft:
            for partition, own_lines in lines.items():
                if own_lines:
                    with (draft / f"{partition}.jsonl").open("wb") as file:
                        file.writelines(own_lines)
            copies.write(draft / manifests.MEDIA_FOLDER)
            (draft / manifests.MANIFEST_FILE).write_bytes(text)
    result = _summary(target, about, hashlib.sha256(text).hexdigest(), not earlier)
    for source in result.sources:
        for reason in (r for r in source.excluded if r.startswith(mixtures.UNKNOWN_SPLIT)):
            caution(
                context,
                f"Leaving out {source.excluded[reason]:,} records of {source.name} {reason}. A "
                "recipe's `splits` can rename it to train, validation, calibration or test.",
                "unknown_split",
            )
        if not (source.records["train"] or loaded[source.name][0].hold_out):
            caution(
                context,
                f"{source.name} has nothing to train on. `resplit` would divide it.",
                "no_training_rows",
            )
    return result


def _loaded(
    context: Context, plan: Mixture, base: Path
) -> dict[str, tuple[MixtureSource, Dataset]]:
    found: dict[str, tuple[MixtureSource, Dataset]] = {}
    for done, own in enumerate(plan.source, 1):
        loader = own.build_loader(base, context.on_event, get_unpacked_folder(context))
        if (name := own.name or loader.short_name) in found:
            raise InputError(f"The mixture has two sources called {name}. Give one a `name`.")
        found[name] = own, loader.load(own.columns)
        context.on_event(Progress("Reading sources", done, len(plan.source), name))
    return found


def _counter(context: Context, plan: Mixture, base: Path) -> Callable[[list[str]], list[int]]:
    def count(texts: list[str]) -> list[int]:
        from decisiontool.learning import backbones

        note(context, f"Counting the tokens of {len(texts):,} long states.")
        name = str(base / plan.tokenizer) if (base / plan.tokenizer).is_dir() else plan.tokenizer
        tokenizer = backbones.find_backbone(name, None, context.on_event).load_tokenizer()
        parts = (
            texts[i : i + _TOKENIZER_BATCH_SIZE]
            for i in range(0, len(texts), _TOKENIZER_BATCH_SIZE)
        )
        return [len(ids) for part in parts for ids in tokenizer(part, verbose=False).input_ids]

    return count


def _lines(
    members: Iterable[MixtureRecord], languages: Mapping[str, str], copies: media_files.MediaCopier
) -> list[bytes]:
    rows, lines = ExampleSerialiser(), []
    for member in members:
        first, name = member.fields[0], member.source
        # Named by their source, so that two sources' yes-or-no questions are never one.
        questions, targets = (
            {name if key == DEFAULT_QUESTION else f"{name}.{key}": own for key, own in each.items()}
            for each in rows.serialise(member.fields)
        )
        row = {
            "id": f"{name}/{member.split}/{first.id}",
            "source": name + ":unseen-options" * member.unseen_options,
            "language": first.language or languages[name] or None,
            "group": member.group,
            "state": copies.rename_files(first.state),
            **({"fields": first.structured} if first.structured else {}),
            "questions": questions,
            "targets": targets,
        }
        lines.append(json_values.dump(row).encode() + b"\n")
    return lines


def _partition(name: str, lines: Sequence[bytes]) -> dict[str, Any]:
    digest = hashlib.sha256()
    for line in lines:
        digest.update(line)
    return {"file": f"{name}.jsonl", "sha256": digest.hexdigest(), "records": len(lines)}


def _sources(
    loaded: Mapping[str, tuple[MixtureSource, Dataset]], members: Mapping[str, list[MixtureRecord]]
) -> dict[str, Any]:
    languages = {
        name: {m.fields[0].language for m in mixtures.iter_partition(own, "train")}
        for name, own in members.items()
    }
    found = {}
    for name, (own, data) in loaded.items():
        recipe = data.source.recipe
        kept = {p: list(mixtures.iter_partition(members[name], p)) for p in PARTITION_ORDER}
        told = {"licence", "credit", "url", "caveat", "public"}
        found[name] = {
            **recipe.model_dump(include=told | (set() if data.files else {"hub", "revision"})),
            "files": _hashes(data.files),
            "recipe_sha256": provenance.hash_rows([(recipe.model_dump(exclude={"folder"}),)]),
            "settings": own.model_dump(exclude_defaults=True),
            "weight": len(languages[name]) / max(1, sum(map(len, languages.values()))),
            "records": {partition: len(some) for partition, some in kept.items()},
            "groups": {partition: len({m.group for m in some}) for partition, some in kept.items()},
            "ids_sha256": {
                partition: provenance.hash_rows((m.split, m.fields[0].id) for m in some)
                for partition, some in kept.items()
            },
            "classes": {partition: _classes(some) for partition, some in kept.items()},
            "excluded": mixtures.tally_exclusions(data, members[name]),
        }
    return found


def _hashes(paths: Sequence[Path]) -> dict[str, str]:
    """By name within the source, so that it is the same wherever that lies."""
    if not paths:
        return {}
    root = Path(os.path.commonpath([path.absolute().parent for path in paths]))
    own = {
        p.absolute().relative_to(root).as_posix(): media_files.hash_file(p) for p in sorted(paths)
    }
    if len(own) <= _MAX_FILES_LISTED:
        return own
    return {f"{len(own)} files": provenance.hash_rows(own.items())}


def _classes(members: Sequence[MixtureRecord]) -> dict[str, int]:
    """An independent label counts where it applies."""
    fields = (e for m in members for e in m.fields if not e.item or e.label == "true")
    return dict(sorted(Counter(e.item or e.label for e in fields).most_common(200)))


def _summary(target: Path, about: Mapping[str, Any], digest: str, created: bool) -> PrepareResult:
    sources = [
        MixtureSourceSummary(
            *(name, own["licence"], own["records"]),
            dict(sum(map(Counter, own["excluded"].values()), Counter[str]())),
        )
        for name, own in about["sources"].items()
    ]
    records = {
        partition: sum(each.records[partition] for each in sources) for partition in PARTITION_ORDER
    }
    return PrepareResult(str(target), digest, created, records, sources)
