"""When two texts count as the same."""

import re
import unicodedata

# Chinese, Japanese and Thai put no spaces between words, so each character counts as one.
UNSPACED = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff"
_UNSPACED = re.compile(f"([{UNSPACED}])")
_ASCII_WORD = re.compile("[a-z0-9]+")
_WRAPPING = "\"'`*\u201c\u201d\u2018\u2019 "


def fold(text: str) -> str:
    """What is left of a text when case, spacing and the encoding of accents do not count."""
    return " ".join(unicodedata.normalize("NFKC", text).split()).casefold()


def normal_answer(text: str) -> str:
    """Also without quotes or bold marks around it, or a final stop. Signs and decimals stay."""
    folded = fold(text)
    return folded.lstrip(_WRAPPING).rstrip(f"{_WRAPPING}.!\u3002") or folded


def spaced(text: str) -> str:
    return _UNSPACED.sub(r" \1 ", text)


def words(text: str) -> list[str]:
    """Runs of letters, digits and the marks that combine with them."""
    if text.isascii():
        return _ASCII_WORD.findall(text.lower())
    kept = (c if unicodedata.category(c)[0] in "LNM" else " " for c in fold(text))
    return spaced("".join(kept)).split()
