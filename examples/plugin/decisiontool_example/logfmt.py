"""An example file format, which reads lines of `key=value` pairs.

text="My card never came" action=cards outcome=right
"""

import shlex
from collections.abc import Iterator

from decisiontool.data.formats import Format, Reading, Row


class Logfmt(Format):
    suffixes = (".logfmt",)

    def read(self, reading: Reading) -> Iterator[Row]:
        with reading.path.open("rb") as lines:
            for number, line in enumerate(lines, 1):
                try:
                    text = line.decode(reading.encoding or "utf-8-sig")
                    pairs = [pair.partition("=") for pair in shlex.split(text)]
                except ValueError as error:  # Report the bad line, and read the rest.
                    yield Row(number, {}, problem=str(error))
                    continue
                if pairs:
                    yield Row(number, {key: value or None for key, _, value in pairs})
