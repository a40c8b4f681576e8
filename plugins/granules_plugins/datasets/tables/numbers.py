"""Numbers as people spell them, with either decimal mark."""

import re
from math import isfinite

# The minus sign, and the full-width forms of East Asian keyboards.
_ASCII_TWINS = {0x2212: ord("-")} | {code + 0xFEE0: code for code in range(0x21, 0x7F)}
_DIGITS = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")
is_plain = re.compile(r"-?[0-9]{1,30}(?:\.[0-9]{1,30})?").fullmatch
"""The usual spelling, which spares most cells all the other tests."""
_GROUPED = {
    mark: re.compile(rf"[-+]?[1-9]\d{{0,2}}([{other}\s'\u2019]\d{{3}})+([{mark}]\d+)?")
    for mark, other in (".,", ",.")
}


def number(cell: str, decimal: str) -> float | None:
    """The finite number that a cell spells with that decimal mark, if any."""
    if is_plain(cell) and (decimal == "." or "." not in cell):
        return float(cell)
    text = in_ascii(cell)
    if _GROUPED[decimal].fullmatch(text):
        text = re.sub(rf"[^-\d{decimal}]", "", text)
    if decimal == ",":
        if "." in text:
            return None
        text = text.replace(",", ".")
    return value if _DIGITS.fullmatch(text) and isfinite(value := float(text)) else None


def in_ascii(cell: str) -> str:
    return cell.strip() if cell.isascii() else cell.strip().translate(_ASCII_TWINS)
