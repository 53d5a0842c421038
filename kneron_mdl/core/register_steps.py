"""Sequences of register accesses, in the form in which our stub takes them: 16 bytes a step."""

import struct

WRITE, MODIFY, WAIT, DELAY, READ = range(5)
STEP_BYTES = 16

_STEP = "<4I"  # kind, address, mask, value


def write(address: int, value: int) -> bytes:
    """Set a whole register."""
    return struct.pack(_STEP, WRITE, address, 0, value)


def writes(base: int, *offsets_and_values: int) -> bytes:
    """Set several registers of one block, in order."""
    each = iter(offsets_and_values)
    return b"".join([write(base + offset, next(each)) for offset in each])


def modify(address: int, mask: int, value: int) -> bytes:
    """Change the bits of `mask`, and keep the others."""
    return struct.pack(_STEP, MODIFY, address, mask, value)


def wait(address: int, mask: int, value: int) -> bytes:
    """Read until the bits of `mask` equal `value`, for about a second at most."""
    return struct.pack(_STEP, WAIT, address, mask, value)


def delay(microseconds: int) -> bytes:
    """Pause for at least this long."""
    return struct.pack(_STEP, DELAY, 0, 0, microseconds)


def phase(*steps: bytes) -> bytes:
    """Steps one after another."""
    return b"".join(steps)


def unpack(steps: bytes) -> "list[tuple[int, ...]]":
    """The kind, address, mask and value of each step."""
    return [struct.unpack_from(_STEP, steps, at) for at in range(0, len(steps), STEP_BYTES)]
