"""The vendor's minions.bin in the place of our stub: the host makes each access by itself."""

from kneron_mdl.core import programmer as frames
from kneron_mdl.core import register_steps
from kneron_mdl.core.errors import DeviceError
from kneron_mdl.core.kdp import word, words
from kneron_mdl.core.line import Deadline, pause
from kneron_mdl.core.stub_client import Programmer, wait_failed

_WAIT_S = 1.0
_POLL_S = 0.01
_SAMPLE_BYTES = 16
_FRAME_S = 300e-6  # a request and its reply take longer, so a shorter delay needs no pause


class RamLoader(Programmer):
    """What `StubNpu` needs of a stub. It checks no address, and always comes fresh from a reset."""

    _note = 0

    def greet(self) -> None:
        super().greet()
        request = frames.request(frames.MEMORY_READ, self._idle_address, 4)
        if self._exchange(request, 4, _WAIT_S) == (frames.ACK, b""):
            raise DeviceError(
                "this stub has no memory commands; name minions.bin, or none for ours"
            )
        self._in_step = False  # in case that reply was only late

    def memory_holds(self, address: int, data: bytes) -> bool:
        """Whether both ends read back right. Between them the frames' CRCs must do."""
        count = min(len(data), _SAMPLE_BYTES)
        starts = {0, len(data) - count}
        return all(self.read_memory(address + at, count) == data[at : at + count] for at in starts)

    def note(self, value: int = 0) -> int:
        self._note = value or self._note
        return self._note

    def run_steps(self, steps: bytes, what: str, repeatable: bool = True) -> None:
        for step in register_steps.unpack(steps):
            kind, address, mask, value = step
            if kind == register_steps.DELAY:
                pause(self.link, max(value * 1e-6 - _FRAME_S, 0))
            elif kind == register_steps.WAIT:
                self._wait(step, what)
            else:
                kept = self._register(address) & ~mask if kind == register_steps.MODIFY else 0
                request = frames.request(frames.MEMORY_WRITE, address, data=words(kept | value))
                self._ask(request, 0, what, repeatable)

    def _register(self, address: int) -> int:
        return word(self.read_memory(address, 4), 0)

    def _wait(self, step: tuple[int, ...], what: str) -> None:
        _, address, mask, value = step
        deadline = Deadline(self.link, _WAIT_S)
        while self._register(address) & mask != value:
            if deadline.passed:
                raise wait_failed(what, step)
            pause(self.link, _POLL_S)
