"""Decode the bytes of a user's text file. Every text reader uses this module."""

from typing import NamedTuple

from bs4.dammit import UnicodeDammit


class DecodedText(NamedTuple):
    """A file's text, and the encoding that was detected."""

    text: str  # without a byte-order mark
    encoding: str


def decode_text(data: bytes) -> DecodedText:
    """Decode by the byte-order mark, else as UTF-8, else as Windows-1252.

    The order is fixed, because statistical detection misreads a table of digits with a single µ in it.
    """
    decoded = UnicodeDammit(data, user_encodings=["utf-8", "windows-1252"])
    return DecodedText(decoded.unicode_markup or "", decoded.original_encoding or "utf-8")
