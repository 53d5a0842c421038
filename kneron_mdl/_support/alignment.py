"""Padding sizes to what memory and hardware take."""


def round_up(count: int, multiple: int) -> int:
    """The least multiple that is at least `count`."""
    return -(-count // multiple) * multiple
