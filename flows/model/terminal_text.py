"""Untrusted text, made safe to print on a terminal."""

import unicodedata

_JOINERS = "\u200c\u200d"


def harmless(value: object, *, lines: bool = False) -> str:
    """Text with its control and direction characters spelled out. With `lines`, line breaks and tabs stay."""
    kept = _JOINERS + ("\n\t" if lines else "")
    return "".join(
        char
        if char.isprintable() or char in kept or unicodedata.category(char) == "Zs"
        else char.encode("unicode_escape").decode()
        for char in str(value)
    )
