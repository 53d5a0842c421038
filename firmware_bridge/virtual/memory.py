"""RAM that costs only what has been written."""

from collections.abc import Iterator

_PAGE_BYTES = 4096


class SparseMemory:
    """Bytes at any address; those never written are zero."""

    def __init__(self) -> None:
        self._pages: dict[int, bytearray] = {}
        self.changes = 0

    def read(self, address: int, size: int) -> bytes:
        blank = bytes(_PAGE_BYTES)
        spans = _spans(address, size)
        return b"".join(self._pages.get(page, blank)[start:end] for page, start, end in spans)

    def write(self, address: int, data: bytes) -> None:
        self.changes += 1
        done = 0
        for page, start, end in _spans(address, len(data)):
            stored = self._pages.setdefault(page, bytearray(_PAGE_BYTES))
            stored[start:end] = data[done : done + end - start]
            done += end - start

    def clear(self, address: int, size: int) -> None:
        self.changes += 1
        for page, stored in self._pages.items():
            start = max(address - page * _PAGE_BYTES, 0)
            end = min(address + size - page * _PAGE_BYTES, _PAGE_BYTES)
            if start < end:
                stored[start:end] = bytes(end - start)


def _spans(address: int, size: int) -> Iterator[tuple[int, int, int]]:
    end = address + size
    while address < end:
        page, start = divmod(address, _PAGE_BYTES)
        count = min(_PAGE_BYTES - start, end - address)
        yield page, start, start + count
        address += count
