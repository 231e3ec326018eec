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
from decisiontool.data import benchmarks, files, json_values, manifest, media, partitioning, places
from decisiontool.data.mixture import Ingredient, Mixture
from decisiontool.data.partitioning import Member
from decisiontool.data.prepared import Rows
from decisiontool.data.sources import Dataset, Source
from decisiontool.errors import InputError
from decisiontool.events import Progress
from decisiontool.schema.records import DEFAULT_QUESTION
from decisiontool.workflows.context import Context, caution, note, unpacked_folder

ORDER = ("train", "development", "calibration", "test")

_MOST_FILES_LISTED = 50
_TEXTS_AT_ONCE = 64


@dataclass(frozen=True)
class KnownSource:
    name: str
    description: str
    licence: str
    credit: str
    url: str
    hub: str | None
    path: str | None
    """Where it is on this machine, if it is."""


@dataclass(frozen=True)
class PreparedSource:
    name: str
    licence: str
    records: dict[str, int]
    """By partition."""
    excluded: dict[str, int]
    """By reason."""


@dataclass(frozen=True)
class Prepared:
    path: str
    manifest_sha256: str
    created: bool
    """False when the folder already held exactly this."""
    records: dict[str, int]
    sources: list[PreparedSource]


def list_sources(context: Context, /) -> list[KnownSource]:
    """List the data sets that can be used by name. Nothing is downloaded."""
    known: dict[str, Source] = registry.working("source")
    shown = {"description", "licence", "credit", "url", "hub"}
    paths = {name: places.of_known(name, source.recipe) for name, source in known.items()}
    return [
        KnownSource(
            name, path=str(paths[name] or "") or None, **own.recipe.model_dump(include=shown)
        )
        for name, own in known.items()
    ]


def prepare_data(
    context: Context, /, mixture: str | Path, output: str | Path | None = None
) -> Prepared:
    """Write the four partitions of a mixture, and its manifest, to a folder."""
    path = Path(mixture).expanduser()
    plan, base = Mixture.read(path), path.parent
    target = Path(output).expanduser() if output is not None else path.with_suffix("")
    earlier = target.is_dir() and manifest.verified(target)
    if not earlier and target.exists() and (not target.is_dir() or any(target.iterdir())):
        raise InputError(f"{target} already exists. Name a new folder with --output.")
    excluded = [base / Path(name).expanduser() for name in plan.exclude]
    frozen, loaded = benchmarks.read(excluded), _loaded(context, plan, base)
    members = {
        name: partitioning.members_of(name, data, own, plan.seed)
        for name, (own, data) in loaded.items()
    }
    every = [member for own in members.values() for member in own]
    partitioning.deal(every, plan, frozen)
    partitioning.within_budget(every, plan, _counter(context, plan, base))
    for name, (own, data) in loaded.items():
        caps = data.source.recipe.most_groups | plan.most_groups | own.most_groups
        partitioning.sample(members[name], caps, plan.seed)
    copies = media.Copies(f"{manifest.MEDIA_FOLDER}/")
    languages = {
        name: own.language or d.source.recipe.language for name, (own, d) in loaded.items()
    }
    lines = {p: _lines(partitioning.kept(every, p), languages, copies) for p in ORDER}
    if not any(lines.values()):
        raise InputError(f"Every record of {path} is excluded, so there is nothing to write.")
    about = {
        "kind": manifest.KIND,
        "format": manifest.FORMAT,
        "settings": plan.model_dump(exclude={"source"}),
        "option_order": "as each source gives it",
        "frozen_benchmarks": {each.name: media.digest(each) for each in excluded},
        "partitions": {p: _partition(p, own) for p, own in lines.items() if own},
        "sources": _sources(loaded, members),
    }
    text = (json.dumps(about, indent=2, ensure_ascii=False) + "\n").encode()
    if earlier and earlier != json.loads(text):
        raise InputError(
            f"{target} holds other prepared data. Remove it, or name another --output."
        )
    if not earlier:
        with files.new_folder(target) as draft:
            for partition, own_lines in lines.items():
                if own_lines:
                    with (draft / f"{partition}.jsonl").open("wb") as file:
                        file.writelines(own_lines)
            copies.write(draft / manifest.MEDIA_FOLDER)
            (draft / manifest.FILE).write_bytes(text)
    result = _summary(target, about, hashlib.sha256(text).hexdigest(), not earlier)
    for source in result.sources:
        for reason in (r for r in source.excluded if r.startswith(partitioning.UNKNOWN_SPLIT)):
            caution(
                context,
                f"Leaving out {source.excluded[reason]:,} records of {source.name} {reason}. A "
                "recipe's `splits` can rename it to train, validation, calibration or test.",
            )
        if not (source.records["train"] or loaded[source.name][0].hold_out):
            caution(context, f"{source.name} has nothing to train on. `resplit` would divide it.")
    return result


def _loaded(context: Context, plan: Mixture, base: Path) -> dict[str, tuple[Ingredient, Dataset]]:
    found: dict[str, tuple[Ingredient, Dataset]] = {}
    for done, own in enumerate(plan.source, 1):
        loader = own.loader(base, context.on_event, unpacked_folder(context))
        if (name := own.name or loader.short_name) in found:
            raise InputError(f"The mixture has two sources called {name}. Give one a `name`.")
        found[name] = own, loader.dataset(own.columns)
        context.on_event(Progress("Reading sources", done, len(plan.source), name))
    return found


def _counter(context: Context, plan: Mixture, base: Path) -> Callable[[list[str]], list[int]]:
    def count(texts: list[str]) -> list[int]:
        from decisiontool.learning import backbones

        note(context, f"Counting the tokens of {len(texts):,} long states.")
        name = str(base / plan.tokenizer) if (base / plan.tokenizer).is_dir() else plan.tokenizer
        tokenizer = backbones.find(name, None, context.on_event).tokenizer()
        parts = (texts[i : i + _TEXTS_AT_ONCE] for i in range(0, len(texts), _TEXTS_AT_ONCE))
        return [len(ids) for part in parts for ids in tokenizer(part, verbose=False).input_ids]

    return count


def _lines(
    members: Iterable[Member], languages: Mapping[str, str], copies: media.Copies
) -> list[bytes]:
    rows, lines = Rows(), []
    for member in members:
        first, name = member.fields[0], member.source
        # Named by their source, so that two sources' yes-or-no questions are never one.
        questions, targets = (
            {name if key == DEFAULT_QUESTION else f"{name}.{key}": own for key, own in each.items()}
            for each in rows.of(member.fields)
        )
        row = {
            "id": f"{name}/{member.split}/{first.id}",
            "source": name + ":unseen-options" * member.unseen_options,
            "language": first.language or languages[name] or None,
            "group": member.group,
            "state": copies.named(first.state),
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
    loaded: Mapping[str, tuple[Ingredient, Dataset]], members: Mapping[str, list[Member]]
) -> dict[str, Any]:
    languages = {
        name: {m.fields[0].language for m in partitioning.kept(own, "train")}
        for name, own in members.items()
    }
    found = {}
    for name, (own, data) in loaded.items():
        recipe = data.source.recipe
        kept = {p: list(partitioning.kept(members[name], p)) for p in ORDER}
        told = {"licence", "credit", "url", "caveat", "public"}
        found[name] = {
            **recipe.model_dump(include=told | (set() if data.files else {"hub", "revision"})),
            "files": _hashes(data.files),
            "recipe_sha256": provenance.sha256_of_rows([(recipe.model_dump(exclude={"folder"}),)]),
            "settings": own.model_dump(exclude_defaults=True),
            "weight": len(languages[name]) / max(1, sum(map(len, languages.values()))),
            "records": {partition: len(some) for partition, some in kept.items()},
            "groups": {partition: len({m.group for m in some}) for partition, some in kept.items()},
            "ids_sha256": {
                partition: provenance.sha256_of_rows((m.split, m.fields[0].id) for m in some)
                for partition, some in kept.items()
            },
            "classes": {partition: _classes(some) for partition, some in kept.items()},
            "excluded": partitioning.exclusions(data, members[name]),
        }
    return found


def _hashes(paths: Sequence[Path]) -> dict[str, str]:
    """By name within the source, so that it is the same wherever that lies."""
    if not paths:
        return {}
    root = Path(os.path.commonpath([path.absolute().parent for path in paths]))
    own = {p.absolute().relative_to(root).as_posix(): media.digest(p) for p in sorted(paths)}
    if len(own) <= _MOST_FILES_LISTED:
        return own
    return {f"{len(own)} files": provenance.sha256_of_rows(own.items())}


def _classes(members: Sequence[Member]) -> dict[str, int]:
    """An independent label counts where it applies."""
    fields = (e for m in members for e in m.fields if not e.item or e.label == "true")
    return dict(sorted(Counter(e.item or e.label for e in fields).most_common(200)))


def _summary(target: Path, about: Mapping[str, Any], digest: str, created: bool) -> Prepared:
    sources = [
        PreparedSource(
            *(name, own["licence"], own["records"]),
            dict(sum(map(Counter, own["excluded"].values()), Counter[str]())),
        )
        for name, own in about["sources"].items()
    ]
    records = {partition: sum(each.records[partition] for each in sources) for partition in ORDER}
    return Prepared(str(target), digest, created, records, sources)
