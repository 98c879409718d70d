"""How vocabularies spell their pieces, and how byte-pair encoding joins them."""

from collections.abc import Mapping

# Byte-level vocabularies spell a visible Latin-1 byte as itself, and the others from U+0100 up.
_VISIBLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
BYTE_OF_CHARACTER = {chr(byte): byte for byte in _VISIBLE} | {
    chr(0x100 + rank): byte for rank, byte in enumerate(sorted({*range(0x100)} - {*_VISIBLE}))
}


def merges_of(ranks: Mapping[str, float]) -> list[tuple[str, str]]:
    """For a vocabulary that joins whichever two neighbours make the piece of the lowest rank."""
    return [
        (piece[:cut], piece[cut:])
        for piece in sorted(ranks, key=ranks.__getitem__)
        for cut in range(len(piece) - 1, 0, -1)
        if piece[:cut] in ranks and piece[cut:] in ranks
    ]
