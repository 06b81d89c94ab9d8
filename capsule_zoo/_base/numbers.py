"""Numbers as people write them: with decimal commas, and marks between thousands."""

import re


def parse_number(text: str, decimal: str | None = None) -> float | None:
    """Read ``1.5``, ``1,5``, ``1e-3``, ``1,234.5`` or ``1 234,5``; return None for anything else.

    ``decimal`` is the decimal mark, which is needed only for the likes of ``1,234``.
    """
    if len(text) > 64:
        return None
    if text.isascii() and text.isdigit():
        return float(text)
    text = text.strip().lstrip("'").replace("−", "-")
    mark = decimal_mark(text) or decimal or ("," if "," in text else ".")
    whole, _, fraction = text.partition(mark)
    if re.fullmatch(r"[+-]?\d{1,3}([.,'’\s]\d{3})+", whole):
        whole = re.sub(r"[^\d+-]", "", whole)
    plain = f"{whole}.{fraction}" if mark in text else whole
    if not re.fullmatch(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?", plain):
        return None
    return float(plain)


def could_be_thousands(text: str) -> bool:
    """Say whether the one mark in a number such as ``1,234`` might part thousands."""
    return bool(re.fullmatch(r"[+-]?[1-9]\d{0,2}[.,]\d{3}", text))


def decimal_mark(text: str) -> str | None:
    """Return the decimal mark that a number shows its writer to use, if it shows one."""
    marks = [character for character in text if character in ".,"]
    if not marks or could_be_thousands(text):
        return None
    if marks.count(marks[-1]) > 1:
        return "." if marks[-1] == "," else ","
    return marks[-1]
