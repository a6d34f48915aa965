"""One spelling for each id or label, whichever program has written it."""

import re
import unicodedata

from fastexp.support.errors import InputError

SPREADSHEET_ERRORS = ("#VALUE!", "#REF!", "#NAME?", "#DIV/0!", "#NUM!")
WHOLE_FLOAT = re.compile(r"-?[0-9]+\.0")
SCIENTIFIC = re.compile(r"-?[0-9](?:[.,][0-9]+)?([eE])\+([0-9]+)")
EXACT_DIGITS = 15


def respell(text: str) -> str:
    """Return an id without spaces around it and in Unicode's form NFC, with `True` as `true` and `17.0` as `17`.

    Raises InputError for one that a spreadsheet has destroyed. Its message follows the name of the column.
    """
    text = unicodedata.normalize("NFC", text.strip())
    if text.lower() in ("true", "false"):
        return text.lower()
    if WHOLE_FLOAT.fullmatch(text):
        return text[:-2]
    scientific = SCIENTIFIC.fullmatch(text)
    if scientific and scientific[1] == "e" and int(scientific[2]) < EXACT_DIGITS:  # R writes 100000 as 1e+05.
        value = float(text.replace(",", "."))
        return str(int(value)) if value.is_integer() else text
    if scientific:
        raise InputError(f"holds {text}. A program has rounded it, and so merged distinct ids. Export them as text.")
    if text in SPREADSHEET_ERRORS:
        raise InputError(f"holds {text}, a spreadsheet's error. Repair the cell.")
    return text


def holds_several(cells: list[str]) -> str | None:
    """Return a cell that shows that this column plainly holds lists of ids, or None."""
    distinct = [cell for cell in dict.fromkeys(cells) if cell]
    if distinct and all(re.fullmatch(r"\[.*\]", cell, re.DOTALL) for cell in distinct):
        return next((cell for cell in distinct if re.search(r"[,|]|[\d'\"] +[\d'\"]", cell)), None)
    for separator in "|^,; ":
        lists = {cell: [part.strip() for part in cell.split(separator)] for cell in distinct}
        several = [cell for cell, parts in lists.items() if len(parts) > 1 and all(parts)]
        are_numbers = all(part.isdecimal() for parts in lists.values() for part in parts)
        if not several or (separator == " " and not are_numbers):
            continue
        if (are_numbers or separator in "|^") and len(set(map(len, lists.values()))) > 2:
            return several[0]
        # The parts of a name, such as "Paris, TX", keep their places. Those of a list move, or stand alone.
        places: dict[str, set[int]] = {}
        for parts in lists.values():
            for place, part in enumerate(parts):
                places.setdefault(part, set()).update([place] if len(parts) > 1 else [-1, -2])
        if 2 * sum(all(len(places[part]) > 1 for part in lists[cell]) for cell in several) > len(several):
            return several[0]
    return None
