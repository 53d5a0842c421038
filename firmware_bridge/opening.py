"""Reaching a board by its name, on either link."""

import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any

from firmware_bridge.board import Board
from firmware_bridge.families import find_family
from firmware_bridge.images import Image, choose_map, load_stub
from firmware_bridge.uart import rom, stubs
from firmware_bridge.uart.board import UartBoard
from firmware_bridge.uart.link import ONLY_PORT, connected
from firmware_bridge.usb.board import UsbBoard
from firmware_bridge.usb.selection import open_named
from kneron_mdl._support.progress import Progress, silent
from kneron_mdl._support.text import decode_text
from kneron_mdl.core import programmer
from kneron_mdl.core.chips import find_chip
from kneron_mdl.core.errors import InputError
from kneron_mdl.core.flash_maps import FlashMap
from kneron_mdl.core.line import ROM_BAUD, Link

_LOG_POLL_S = 0.1
_LONGEST_LINE = 4096


def is_usb(board: str | Link) -> bool:
    """Whether a board's name is that of a USB device, rather than of a serial port."""
    return isinstance(board, str) and board.partition(":")[0] == "usb"


@contextmanager
def open_board(
    board: str | Link = ONLY_PORT,
    chip: str | None = None,
    *,
    stub: Image | None = None,
    flash_map: str | FlashMap | None = None,
    info_address: int | None = None,
    models_address: int | None = None,
    flash_bytes: int | None = None,
    baud: int = programmer.BAUD,
    chunk_bytes: int | None = None,
    wait_s: float = rom.RESET_WAIT_S,
    progress: Progress = silent,
    prompt: stubs.Prompt = stubs.no_prompt,
    **device_options: Any,
) -> Iterator[Board]:
    """A `Board` for the block, to ask what it holds, and to read, verify or replace its flash.

    Args:
        board: A USB device such as "usb", a serial port, or "auto" for the only port.
        chip: Refuse a board with another chip.
        stub: The vendor's flash programmer, which a KL720 on a serial port needs.
        flash_map: By default the stock one, or on a serial port the one that holds a model.
        info_address: Of fw_info.bin, for a product's own map.
        models_address: Of all_models.bin.
        flash_bytes: The size of the flash.
        baud: The rate of our own stub.
        chunk_bytes: The most data in a frame.
        wait_s: How long to wait for a reset.
        progress: Called with the stage, and how much of how much is done.
        prompt: Gets the request to press reset.
        device_options: Those of a USB device, such as `firmware`.
    """
    chip = find_family(find_chip(chip).name).chip if chip else None
    moves = (info_address, models_address, flash_bytes)
    if is_usb(board):
        usb, options = open_named(str(board), device_options, chip)
        with closing(usb):
            where = choose_map(usb.chip, flash_map, None).moved(*moves)
            yield UsbBoard(usb, where, options.get("firmware"), progress)
        return
    if device_options:
        raise InputError(f"{', '.join(device_options)}: only a USB device has such options")
    given = None if stub is None else load_stub(stub, chip)
    kind = given.kind if given else None
    request = stubs.StubRequest(
        chip or (given.chip if given else None), given, baud, wait_s, progress, prompt
    )
    if request.chip:  # what is wrong shows before anyone presses reset
        choose_map(request.chip, flash_map, kind).moved(*moves)
        request.check_writes_flash(request.chip)
    with connected(board) as link:
        chip = stubs.start_stub(link, request, for_flash=True).chip
        where = choose_map(chip, flash_map, kind).moved(*moves)
        chunk_bytes = stubs.choose_chunk(where, request.is_ours, chunk_bytes)
        found = UartBoard(*stubs.connect_programmer(link, request, where, chunk_bytes), progress)
        is_stock = flash_map is None and info_address is None and models_address is None
        if is_stock and not found.flashed_record() and (other := found.other_map_in_use()):
            found.flash_map = other.moved(size_bytes=found.flash_map.size_bytes)
        yield found


def read_log(
    board: str | Link = ONLY_PORT, seconds: float | None = None, **device_options: Any
) -> Iterator[str]:
    """The lines that a board's firmware prints, for so long or until closed. Nothing is sent.

    `board` is a serial port, or a USB device whose firmware has the endpoint for it.
    """
    if is_usb(board):
        usb, _ = open_named(str(board), device_options, None)
        with closing(usb):
            yield from _lines(usb.read_log, time.monotonic, seconds)
        return
    with connected(board) as link:
        link.set_baud(ROM_BAUD)
        yield from _lines(link.poll, link.now, seconds)


def _lines(poll: Any, now: Any, seconds: float | None) -> Iterator[str]:
    end, rest = None if seconds is None else now() + seconds, b""
    while end is None or now() < end:
        data = poll(_LOG_POLL_S)
        *lines, rest = (rest + data).split(b"\n")
        if not data or len(rest) > _LONGEST_LINE:  # a prompt has no line end
            lines, rest = [*lines, rest], b""
        texts = (decode_text(line, "ascii", "replace").strip("\0\r") for line in lines)
        yield from filter(None, texts)
    if rest:
        yield decode_text(rest, "ascii", "replace")
