"""Reads CLEVR and ScreenQA, and builds typed questions from their annotations."""

import random
from collections.abc import Iterator, Mapping
from typing import Any

from decisiontool.data.datasets.conversion import EXCLUSION_KEY
from decisiontool.data.sources import Raw

SplitRows = Iterator[tuple[str, dict[str, Any]]]

_ATTRIBUTES = {
    "query_color": ("gray", "red", "blue", "green", "brown", "purple", "cyan", "yellow"),
    "query_material": ("rubber", "metal"),
    "query_shape": ("cube", "sphere", "cylinder"),
    "query_size": ("small", "large"),
}
_MAX_OBJECTS = 10

_RICO_SCREEN = (1440, 2560)
_MAX_REGIONS = 128


def read_clevr(raw: Raw) -> SplitRows:
    """Yield CLEVR's questions. A question's program is used only to find its possible answers."""
    for published, split in (("train", "train"), ("val", "test")):
        for dataset in raw.json(f"questions/CLEVR_{published}_questions.json"):
            for item in dataset["questions"]:
                kind = item["program"][-1]["function"]
                question: dict[str, Any] = {"type": "noul", "instructions": item["question"]}
                if kind == "count":
                    levels = list(map(str, range(_MAX_OBJECTS + 1)))
                    question |= {"type": "score", "criteria": levels}
                elif kind in _ATTRIBUTES:
                    question |= {"type": "choice", "criteria": dict.fromkeys(_ATTRIBUTES[kind])}
                row = {
                    "id": item["question_index"],
                    "image": f"images/{published}/{item['image_filename']}",
                    "questions": {question["type"]: question},
                    "targets": {question["type"]: item["answer"]},
                }
                yield split, row


def _walk_depth_first(node: Mapping[str, Any] | None) -> Iterator[Mapping[str, Any]]:
    if node is not None:
        yield node
        for child in node.get("children") or ():
            yield from _walk_depth_first(child)


def _find_regions(hierarchy: Mapping[str, Any]) -> dict[int, tuple[int, ...]]:
    """Return each visible leaf's box, in thousandths of the screen, by depth-first index.

    The candidate regions depend on neither the question nor the answer.
    """
    boxes = {}
    for index, node in enumerate(_walk_depth_first(hierarchy["activity"]["root"])):
        edges = zip(node["bounds"], _RICO_SCREEN * 2, strict=True)
        box = tuple(min(1000, max(0, round(1000 * edge / size))) for edge, size in edges)
        is_leaf = not any(node.get("children") or ())
        if is_leaf and node.get("visible-to-user") and box[0] < box[2] and box[1] < box[3]:
            boxes[index] = box
    return boxes


def read_screenqa(raw: Raw) -> SplitRows:
    for split in ("train", "validation", "test"):
        for dataset in raw.json(f"answers_and_bboxes/{split}.json"):
            for index, item in enumerate(dataset):
                yield split, _build_screen_row(raw, item, index)


def _build_screen_row(raw: Raw, item: Mapping[str, Any], index: int) -> dict[str, Any]:
    stem = f"combined/{int(item['image_id'])}"
    hierarchy = next(raw.json(f"{stem}.json"), None)
    if hierarchy is None or not (raw.folder / f"{stem}.jpg").is_file():
        return {EXCLUSION_KEY: "missing screenshot or hierarchy"}
    regions = _find_regions(hierarchy)
    marked = [[x["vh_index"] for x in rater["ui_elements"]] for rater in item["ground_truth"]]
    if any(len(rater) > 1 for rater in marked):
        return {EXCLUSION_KEY: "several answer elements"}
    if len(set(map(tuple, marked))) > 1:
        return {EXCLUSION_KEY: "the raters disagree"}
    if not any(marked):
        return {EXCLUSION_KEY: "no answer on the screen"}
    boxes = sorted(set(regions.values()), key=lambda box: (box[1], box))
    if (answer := regions.get(marked[0][0])) is None:
        return {EXCLUSION_KEY: "the answer is no candidate region"}
    if not 2 <= len(boxes) <= _MAX_REGIONS:
        return {EXCLUSION_KEY: "too few or too many regions"}
    names = {box: f"region {number}" for number, box in enumerate(boxes, 1)}
    wording = "left {}, top {}, right {}, bottom {}".format
    # The yes-or-no question names the answer half of the time, and otherwise any other region.
    draw = random.Random(f"{stem} {item['question']}")
    shown = answer if draw.random() < 0.5 else draw.choice([b for b in boxes if b != answer])
    check = f"{item['question']} The answer is in the region at {wording(*shown)}."
    criteria = {name: wording(*box) for box, name in names.items()}
    return {
        "id": index,
        "image": f"{stem}.jpg",
        "questions": {
            "region": {
                "type": "choice",
                "instructions": item["question"],
                "criteria": criteria,
            },
            "check": {"type": "noul", "instructions": check},
        },
        "targets": {"region": names[answer], "check": shown == answer},
    }
