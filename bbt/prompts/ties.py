"""Which label wins a tie."""

import zlib
from collections.abc import Mapping, Sequence

# Added to one of several labels that tie.
TIE_BREAK = 1e-6


def drawn_label(row: Mapping[str, str], tied: Sequence[int], words: Sequence[Sequence[str]]) -> int:
    """By the row's text, so that it is not always the first, whatever the labels' order."""
    text = repr([row[name] for name in sorted(row)])
    return sorted(tied, key=lambda label: words[label][0])[
        zlib.crc32(text.encode()) // 7 % len(tied)
    ]
