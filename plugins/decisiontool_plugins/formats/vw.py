"""Vowpal Wabbit's text formats: `--cb`, with a line an event, and `--cb_adf`, with a block.

VW accepts impossible labels in silence, so they are passed on as written, to be checked like any
other file's. Features become the state's words; namespaces are dropped.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Any, NamedTuple

from decisiontool.data import text_files
from decisiontool.data.formats import Format, Reading, Row
from decisiontool.errors import format_count
from decisiontool.events import Note

_FIRST_LINE = re.compile(rb"\s*(shared\s*\||(\d+\s+)*\d+:[-+\d.e]+:[-+\d.e]+[^|,;\n]*\|)")
_LINES_EXAMINED = 10_000


class _VwLine(NamedTuple):
    number: int
    raw: str
    labels: list[str]
    tag: str | None
    words: str

    @property
    def shared(self) -> bool:
        return self.labels == ["shared"]


class VowpalWabbit(Format):
    suffixes = (".vw",)

    def recognises(self, start: bytes) -> bool:
        return _FIRST_LINE.match(start.removeprefix(b"\xef\xbb\xbf")) is not None

    def read(self, reading: Reading) -> Iterator[Row]:
        encoding = text_files.detect_encoding(reading)
        in_blocks = _has_blocks(text_files.read_lines(reading, encoding))
        lines = (
            _parse(n, line) for n, line in enumerate(text_files.read_lines(reading, encoding), 1)
        )
        if in_blocks:
            rows = (_block_row(block) for block in _blocks(lines))
        else:
            rows = (_line_row(line, reading.options) for line in lines if line.raw)
        unlabelled = 0
        for row in rows:
            if row is None:
                unlabelled += 1
            else:
                yield row
        if unlabelled:
            reading.on_event(Note(f"Left out {format_count(unlabelled, 'event')} with no label."))


def _has_blocks(lines: Iterable[str]) -> bool:
    """A `shared` line says so. So do groups of several lines with one label each."""
    blocks = list(_blocks(_parse(0, line) for line in islice(lines, _LINES_EXAMINED)))
    one_label = (len(b) > 1 and sum(bool(line.labels) for line in b) == 1 for b in blocks)
    return any(block[0].shared for block in blocks) or (len(blocks) > 1 and all(one_label))


def _parse(number: int, line: str) -> _VwLine:
    head, _, features = line.strip().partition("|")
    labels, tag = head.split(), None
    # A tag starts with an apostrophe, or touches the bar.
    touching = head[-1:].strip() and labels[-1] != "shared" and ":" not in labels[-1]
    if labels and (labels[-1].startswith("'") or (touching and features)):
        tag = labels.pop().removeprefix("'")
    # A word that touches its bar is a namespace.
    words = [
        w for space in features.split("|") for w in space.split()[1 if space[:1].strip() else 0 :]
    ]
    return _VwLine(number, line.strip(), labels, tag, " ".join(words))


def _broken(lines: Sequence[_VwLine], why: str) -> Row:
    return Row(lines[0].number, {"line": "\n".join(line.raw for line in lines)}, why)


def _feedback(label: str, tag: str | None) -> dict[str, Any]:
    _, cost, *probability = label.split(":", 2)
    return {
        "cost": cost or None,
        "propensity": probability[0] if probability else None,
        "tag": tag,
        "meta": tag and {"tag": tag},
    }


def _line_row(line: _VwLine, names: Sequence[str]) -> Row | None:
    played = [label for label in line.labels if ":" in label]
    numbers = [label.partition(":")[0] for label in line.labels]
    if "|" not in line.raw:
        return _broken([line], "there is no | before the features")
    if len(played) > 1:
        return _broken([line], "more than one action has a cost")
    if not played:
        return None
    if not all(re.fullmatch(r"[0-9]{1,9}", number) for number in numbers):
        return _broken([line], "an action must be a whole number, as in 2:-1:0.8")
    if names and not all(1 <= int(number) <= len(names) for number in numbers):
        return _broken([line], f"--options names only the actions 1 to {len(names)}")
    offered = [names[int(number) - 1] if names else str(int(number)) for number in numbers]
    asked = {
        "state": line.words,
        "options": offered if len(offered) > 1 else None,
        "action": offered[line.labels.index(played[0])],
    }
    return Row(line.number, asked | _feedback(played[0], line.tag))


def _blocks(lines: Iterable[_VwLine]) -> Iterator[list[_VwLine]]:
    """A blank line ends a block. So does the next `shared`, since pasted data loses blank lines."""
    block: list[_VwLine] = []
    for line in lines:
        if block and (not line.raw or line.shared):
            yield block
            block = []
        if line.raw:
            block.append(line)
    if block:
        yield block


def _block_row(block: list[_VwLine]) -> Row | None:
    shared, *options = block
    played = [line for line in options if line.labels]
    if not shared.shared:
        return _broken(block, "the event has no `shared` line, so it has no state")
    if not played:
        return None
    if len(played) > 1 or len(played[0].labels) > 1 or ":" not in played[0].labels[0]:
        return _broken(block, "exactly one option must have a label, as in 0:-1:0.8")
    # The chosen option is the line with the label; the label's own number means nothing.
    asked = {
        "state": shared.words,
        "options": [line.words for line in options],
        "action": played[0].words,
    }
    return Row(shared.number, asked | _feedback(played[0].labels[0], shared.tag or played[0].tag))
