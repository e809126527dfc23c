"""When two texts count as the same."""

import unicodedata


def fold(text: str) -> str:
    """What is left of a text when case, spacing and the encoding of accents do not count."""
    return " ".join(unicodedata.normalize("NFKC", text).split()).casefold()
