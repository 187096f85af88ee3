"""Counts with a singular or plural noun."""


def format_count(count: int, noun: str, plural: str = "") -> str:
    """Return text such as "1 frame" or "1,200 frames". `plural` replaces the regular plural of `noun`."""
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"
