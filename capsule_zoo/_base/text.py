"""Names and figures as they are shown in terminals, pages, pictures and headers."""

import re
from collections.abc import Mapping


def class_name(class_id: int, class_names: Mapping[int, str]) -> str:
    """Return a class's name, or ``class 7`` for one that has none."""
    return class_names.get(class_id) or f"class {class_id}"


def percent(fraction: float | None) -> str:
    """Return a fraction times 100, or a dash where it is undefined."""
    return "-" if fraction is None else f"{100 * fraction:.2f}"


def one_line(text: str, longest: int | None = None) -> str:
    """Return text without control characters, cut to ``longest`` characters."""
    text = "".join(letter if letter.isprintable() else " " for letter in text).rstrip()
    return text if longest is None or len(text) <= longest else text[: longest - 1] + "…"


def as_spreadsheet_text(cell: str) -> str:
    """Keep a spreadsheet from running a name as a formula. A negative number stays a number."""
    is_formula = cell.startswith(("=", "+", "-", "@", "\t", "\r"))
    return f"'{cell}" if is_formula and not re.fullmatch(r"-[\d.]+", cell) else cell
