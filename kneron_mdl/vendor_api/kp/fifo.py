"""The queue between a script's sends and its receives."""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

from kneron_mdl.core.errors import Error
from kneron_mdl.parser import Model
from kneron_mdl.vendor_api.kp.errors import Refusal
from kneron_mdl.vendor_api.kp.results import HwPreProcInfo
from kneron_mdl.vendor_api.kp.return_codes import ApiReturnCode

BUFFERS = 3  # for inputs, and as many for results, unless the script sets their number
UNREAD_LIMIT = 64  # sends that each device keeps while no other thread receives

_POLL_SECONDS = 0.05  # a thread's end cannot be waited for along with a condition


@dataclass
class Inference:
    """One run of a model. A send makes one for each crop."""

    model: Model
    number: int
    is_image: bool
    outputs: "Future[Any] | Error"
    crop_number: int = 0
    reports: list[HwPreProcInfo] = field(default_factory=list)
    preprocess_seconds: float = 0.0

    def cancel(self) -> None:
        """Drop the run if it has not ended."""
        if isinstance(self.outputs, Future):
            self.outputs.cancel()


class Fifo:
    """Holds what was sent, oldest first. Any thread may send or receive."""

    def __init__(self, device_count: int) -> None:
        self.timeout_ms = 0  # 0 waits for ever
        self.drops = False
        self.input_buffers = self.result_buffers = BUFFERS
        self._device_count = device_count
        self._sends: deque[deque[Inference]] = deque()
        self._changed = threading.Condition()
        self._receiver: threading.Thread | None = None
        self._closed = False

    def wait_for_room(self) -> None:
        """Wait until a send fits, or the timeout passes."""
        with self._changed:
            self._wait(self._has_room, "the device's queue is full; receive its results")

    def put(self, inferences: Iterable[Inference]) -> None:
        """Queue the runs of one send."""
        with self._changed:
            self._sends.append(deque(inferences))
            while self.drops and len(self._sends) > self._capacity():
                # Results that a board would have finished stay; its oldest waiting input goes.
                oldest_input = self.result_buffers * self._device_count
                for inference in self._sends[oldest_input]:
                    inference.cancel()
                del self._sends[oldest_input]
            self._changed.notify_all()

    def take(self) -> Inference:
        """The oldest run, waiting for one until the timeout passes."""
        with self._changed:
            self._receiver = threading.current_thread()
            self._wait(lambda: bool(self._sends), "every result has been received; send first")
            inference = self._sends[0].popleft()
            if not self._sends[0]:
                self._sends.popleft()
                self._changed.notify_all()
            return inference

    def clear(self, close: bool = False) -> None:
        """Cancel all that was sent. After `close`, every wait fails."""
        with self._changed:
            sends, self._sends = self._sends, deque()
            self._closed |= close
            self._changed.notify_all()
        for send in sends:
            for inference in send:
                inference.cancel()

    def _capacity(self) -> int:
        return (self.input_buffers + self.result_buffers) * self._device_count

    def _has_room(self) -> bool:
        if self.drops or len(self._sends) < self._capacity():
            return True
        # A sender is held back only for a receiver's sake. Scripts end theirs in either order.
        receiver = self._receiver
        if receiver and receiver.is_alive() and receiver is not threading.current_thread():
            return False
        return len(self._sends) < UNREAD_LIMIT * self._device_count

    def _wait(self, is_ready: Callable[[], bool], cause: str) -> None:
        deadline = time.monotonic() + self.timeout_ms / 1000 if self.timeout_ms else None
        while not (self._closed or is_ready()):
            left = _POLL_SECONDS if deadline is None else deadline - time.monotonic()
            if left <= 0 or (deadline is None and _is_only_thread()):
                raise Refusal(ApiReturnCode.KP_ERROR_USB_TIMEOUT_N7, cause)
            self._changed.wait(min(left, _POLL_SECONDS))
        if self._closed:
            raise disconnected()


def disconnected() -> Refusal:
    """The refusal of a call on a closed group."""
    return Refusal(ApiReturnCode.KP_ERROR_USB_NO_DEVICE_N4, "the device group is disconnected")


def _is_only_thread() -> bool:
    """Whether nobody is left who could end a wait."""
    return sum(thread.is_alive() for thread in threading.enumerate()) == 1
