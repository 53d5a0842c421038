"""Expands the KL720's compressed weights.

Plain data is cut into pieces of eight u16. A piece is stored as its non-zero values and a
Huffman-coded mask byte that says where they go. Values make up stream 0; masks alternate between
streams 1 and 2. A block deals the streams out in 32-byte words, which its header words list.
"""

import numpy as np

from kneron_mdl.core.errors import FormatError

TABLE_BYTES = 448
MAX_PLAIN_BYTES = 512 << 20  # the largest board has 128 MiB
_WORD = 32
_END = 3
_FILLER = np.tile(np.array([0x00, 0xFF], np.uint8), 8)


def _streams(block: np.ndarray) -> tuple[list[np.ndarray], tuple[int, int]]:
    """The three streams, top bit first, and the unused bits at the ends of streams 1 and 2."""
    if not len(block) or len(block) % _WORD:
        raise FormatError(f"a compressed block of {len(block)} bytes is not whole 32-byte words")
    words = block.reshape(-1, _WORD)[:, ::-1]
    owners = np.full(len(words), _END, np.uint8)
    at = 0
    while at < len(words):
        pairs = (words[at, :, None] >> np.array([6, 4, 2, 0], np.uint8) & 3).ravel()
        if pairs[0] > 1 or (at == 0 and pairs[0] == 0):
            raise FormatError(f"word {at} of a compressed block is not a header")
        tags = pairs[18:] if pairs[0] else pairs[1:]
        ends = np.flatnonzero(tags == _END)
        listed = tags[: ends[0]] if len(ends) else tags
        if at + 1 + len(listed) > len(words):
            raise FormatError("a compressed block ends before the words that its header lists")
        owners[at + 1 : at + 1 + len(listed)] = listed
        at = len(words) if len(ends) else at + 1 + len(listed)
    first = int.from_bytes(words[0].tobytes(), "big")
    unused = (first >> 238 & 0xFF, first >> 222 & 0xFF)
    return [words[owners == stream].ravel() for stream in range(3)], unused


class CodeTable:
    """For each value of the next eight bits: the mask they begin with, and the bits it takes."""

    def __init__(self, block: np.ndarray) -> None:
        stream = _streams(block)[0][1]
        if len(stream) != 13 * _WORD:
            raise FormatError(f"the code table has {len(stream) // _WORD} words, not 13")
        bits = np.unpackbits(stream).reshape(13, 256)[:, :252].reshape(-1, 12)[:256]
        items = bits @ (1 << np.arange(11, -1, -1))
        self._escapes = items >> 11 == 0
        self._lengths = ((items >> 8 & 7) + 1).astype(np.uint8)
        self._masks = (items & 0xFF).astype(np.uint8)

    def _decode(self, stream: np.ndarray, unused_bits: int) -> np.ndarray:
        end = 8 * len(stream) - unused_bits
        padded = np.concatenate([stream, np.zeros(4, np.uint8)]).astype(np.uint16)
        pairs = padded[:-1] << 8 | padded[1:]
        ahead = (pairs[:, None] >> np.arange(8, 0, -1, dtype=np.uint16)).astype(np.uint8).ravel()
        # Only this walk is serial: where a code starts depends on the one before.
        advance = (self._lengths + self._escapes * np.uint8(8))[ahead].tobytes()
        is_start = bytearray(len(advance))
        at = 0
        while at < end:
            is_start[at] = 1
            at += advance[at]
        if at != end:
            raise FormatError("the masks of a compressed block do not end where its header says")
        starts = np.flatnonzero(np.frombuffer(is_start, bool))
        codes = ahead[starts]
        return np.where(
            self._escapes[codes], ahead[starts + self._lengths[codes]], self._masks[codes]
        )

    def expand(self, block: np.ndarray) -> np.ndarray:
        """The plain bytes of one data block."""
        (values, *coded), unused = _streams(block)
        first, second = map(self._decode, coded, unused)
        if len(first) - len(second) not in (0, 1):
            raise FormatError(
                f"a compressed block has {len(first)} and {len(second)} masks by turns"
            )
        masks = np.empty(len(first) + len(second), np.uint8)
        if 16 * len(masks) > MAX_PLAIN_BYTES:
            raise FormatError(f"a compressed block expands to more than {MAX_PLAIN_BYTES} bytes")
        masks[0::2], masks[1::2] = first, second
        present = np.unpackbits(masks).view(bool)
        stored, count = values.view("<u2"), np.count_nonzero(present)
        if not 0 <= len(stored) - count < 16:
            raise FormatError(f"a compressed block holds {len(stored)} values for {count} places")
        plain = np.zeros(len(present), "<u2")
        plain[present] = stored[:count]
        entries = plain.view(np.uint8)
        return entries[:-16] if np.array_equal(entries[-16:], _FILLER) else entries
