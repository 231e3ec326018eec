"""Numbers as spreadsheets write them in text, with either decimal mark."""

import re
import unicodedata

POINT, COMMA = ".", ","
CURRENCY = re.compile(r"[$€£¥₹]")

_SPACES_IN_THOUSANDS = re.compile(r"(?<=\d)[\s'\u2019](?=\d{3}(?!\d))")
_ACCOUNTING_NEGATIVE = re.compile(r"\A(?:\((.+)\)|(.+)-)\Z")
_PATTERNS = {
    # A leading zero, as in 007, makes a code and not a number.
    mark: re.compile(
        rf"[+-]?(?:(?:0|[1-9]\d*|[1-9]\d{{0,2}}(?:\{other}\d{{2,3}})*\{other}\d{{3}})"
        rf"(?:\{mark}\d+)?|\{mark}\d+)(?:e[+-]?\d+|%)?|[+-]?(?:nan|inf|infinity)",
        re.ASCII,
    )
    for mark, other in ((POINT, COMMA), (COMMA, POINT))
}


def readings(text: str) -> dict[str, float]:
    """The number that `text` is under each decimal mark which fits it. Empty if it is no number."""
    text = unicodedata.normalize("NFKC", text).replace("\u2212", "-")
    text = _SPACES_IN_THOUSANDS.sub("", CURRENCY.sub("", text, count=1)).strip().lower()
    text = _ACCOUNTING_NEGATIVE.sub(r"-\1\2", text).replace(" %", "%")
    found = {}
    for mark, other in ((POINT, COMMA), (COMMA, POINT)):
        if _PATTERNS[mark].fullmatch(text):
            found[mark] = float(text.replace(other, "").replace(mark, ".").replace("%", "e-2"))
    return found
