"""Users' text, made inert for where it is shown."""

import re

# Control characters, and the ones that reorder the text around them.
_UNSAFE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")

# An underscore inside a word is no emphasis, and a bracket is no link until `(` or `[` follows.
_MARKDOWN = re.compile(r"[\\`*<>|&~#$]|(?<![^\W_])_|_(?![^\W_])|\](?=[(\[:])")


def escape_controls(text: str) -> str:
    """With anything that a terminal would obey spelt out instead, as in `\\x1b`."""
    return _UNSAFE.sub(lambda found: found[0].encode("unicode_escape").decode(), text)


def escape_markdown(text: str) -> str:
    return _MARKDOWN.sub(r"\\\g<0>", escape_controls(text))


def escape_multiline(text: str) -> str:
    """`printable`, but with its lines kept."""
    return "\n".join(escape_controls(line.expandtabs(4)) for line in text.split("\n"))


def truncate_line(text: str, most: int) -> str:
    """`printable`, on one line of at most that many characters."""
    line = escape_controls(" ".join(text[: 4 * most].split()))
    return line if len(line) <= most and len(text) <= 4 * most else line[: most - 1] + "\u2026"
