"""Playing either side of a recording of the vendor's host programs."""

import json
from dataclasses import dataclass
from types import SimpleNamespace

from firmware_bridge.usb.link import UsbDevice, UsbLink
from kneron_mdl.core import programmer
from kneron_mdl.core.errors import DeadlineError


@dataclass
class Line:
    to_device: bool
    data: bytes
    fields: dict

    def check(self, sent):
        assert self.to_device, f"{sent[:24].hex()} was sent where {self.fields['note']} answers"
        assert len(sent) == len(self.data) + self.fields.get("omitted", 0)
        head, expected = bytearray(sent[: len(self.data)]), self.data
        for start, length in self.fields.get("dont_care", ()):
            head[start : start + length] = expected[start : start + length]
        assert head == expected, self.fields["note"]


def rows(shared, name):
    return list(
        map(json.loads, (shared / "transcripts" / f"{name}.jsonl").read_text().splitlines())
    )


def load(shared, name, *notes):
    """The lines of a recording; with `notes`, only those made during these functions."""
    return [
        Line(row["dir"] == "h2d", bytes.fromhex(row["hex"]), row)
        for row in rows(shared, name)
        if not notes or row["note"] in notes
    ]


class RecordedLink:
    """Insists on the vendor's bytes and baud rates, and gives the recorded replies.

    The vendor sleeps where we poll with the no-op, so that is acknowledged as the real stubs do.
    """

    name = "the recording"

    def __init__(self, lines):
        self.lines = list(lines)
        self.baud = 115200
        self.time = 0.0
        self.owed = b""

    def write(self, data):
        if data == programmer.request(programmer.NO_OP):
            self.owed = programmer.reply(programmer.ACK)
            return
        line = self.lines.pop(0)
        line.check(data)
        assert self.baud == line.fields["baud"]

    def poll(self, seconds, expected=1):
        data, self.owed = self.owed, b""
        if not data and self.lines and not self.lines[0].to_device:
            data = self.lines.pop(0).data
        self.time += 0 if data else seconds
        return data

    def set_baud(self, baud):
        self.baud = baud

    def now(self):
        return self.time


class RecordedUsb(UsbLink):
    """The same for USB, beneath the code that cuts transfers and marks their ends."""

    def __init__(self, chip, lines, firmware="kdp2"):
        self.lines = list(lines)
        handle = SimpleNamespace(write=self._take, read=self._give, ctrl_transfer=self._control)
        self.device = UsbDevice(chip, firmware, "flash", 0x12345678, "1-1", handle)
        self._in, self._out, self._packet_bytes = 0x81, 0x02, 512

    def _take(self, endpoint, data, timeout):
        line = self.lines.pop(0)
        line.check(data)
        assert line.fields["ep"] == hex(endpoint)
        return len(data)

    def _give(self, endpoint, size, timeout):
        if not self.lines or self.lines[0].to_device:
            raise DeadlineError("nothing was recorded")
        assert len(self.lines[0].data) < size
        return self.lines.pop(0).data

    def _control(self, request_type, request, value, index, data, timeout):
        numbers = value.to_bytes(2, "little") + index.to_bytes(2, "little")
        self.lines.pop(0).check(bytes((request_type, request)) + numbers + bytes(2))
        return 0

    def reconnect(self):
        pass


def phases(shared, chip, *names):
    """The recorded register steps of these phases, in this order, with their numbers parsed."""
    recorded = rows(shared, f"{chip.lower()}_registers")
    return [
        {
            key: int(value, 16) if str(value).startswith("0x") else value
            for key, value in row.items()
        }
        for name in names
        for row in recorded
        if row["phase"] == name
    ]


def check_writes(accesses, recorded):
    """`accesses` are ("write", address, old, new) and ("sleep",)."""
    changes = [row for row in recorded if row["op"] in ("write", "modify", "clear", "sleep")]
    assert len(accesses) == len(changes) > 0
    for access, row in zip(accesses, changes, strict=True):
        if row["op"] == "sleep":
            assert access == ("sleep",)
            continue
        _, address, old, new = access
        mask = {"write": 0xFFFFFFFF, "clear": 0}.get(row["op"], row.get("mask"))
        assert (address, new) == (row["address"], old & ~mask | row.get("value", 0)), row
