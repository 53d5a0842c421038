"""Damage files at random and ask everything: `damage.py ROUNDS FILE...`. Prints how many opened."""

import io
import struct
import sys

from kneron_mdl.core.container import Container
from kneron_mdl.core.errors import Error
from tests.core.portable.answers import answers
from tests.core.portable.helpers import ticks

WORDS = (0, 1, 2, 3, 4, 5, 8, 16, 255, 0xFFFF, 0x7FFFFFFF, 0x80000000, 0xFFFFFFFC, 0xFFFFFFFF)


def question(source):
    """Whether the file opened. Only the container may raise, and only our errors."""
    try:
        container = Container(source)
        sessions = [container.open(position) for position in range(len(container))]
        container.name(0)
    except Error:
        return False
    for session in sessions:
        answers(session)
    return True


def damaged(original, numbers):
    data = bytearray(original)
    for _ in range(1 + next(numbers) % 3):
        at = next(numbers) % (len(data) - 4)
        if next(numbers) % 2:
            data[at] = next(numbers) & 255
        else:
            struct.pack_into("<I", data, at & ~3, WORDS[next(numbers) % len(WORDS)])
    return data if next(numbers) % 20 else data[: next(numbers) % len(data)]


def main(rounds, paths):
    opened = 0
    for path in paths:
        with open(path, "rb") as file:
            original = file.read()
        numbers = ticks(len(original))
        for count in range(rounds):
            data = damaged(original, numbers)
            opened += question(data if count % 2 else io.BytesIO(data))
    return opened


if __name__ == "__main__":
    print(main(int(sys.argv[1]), sys.argv[2:]))
