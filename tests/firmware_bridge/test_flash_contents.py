"""Asking, reading and verifying a board's flash, and writing firmware or a whole image."""

import json
import random
import struct
from contextlib import ExitStack
from types import SimpleNamespace

import pytest

import kneron_mdl as km
from firmware_bridge import Mismatch, open_board, plan_firmware, plan_image, read_log
from firmware_bridge.virtual import BoardServer, DirectLink
from firmware_bridge.virtual.usb_backend import VirtualUsbBackend
from kneron_mdl.core.errors import DeviceError, InputError, UnsupportedError
from tests.firmware_bridge import bench
from tests.firmware_bridge.bench import MAPS, booted, bulky, chip_of, held, program_image

KL720_SPL = b"\0\1\2\3" + bench.stand_in("spl", 600)


def slot_image(address, size):
    """Mostly blank, so that it is quick to write, and with a right word sum."""
    body = program_image(address).ljust(size - 4, b"\xff")
    return body + struct.pack("<I", sum(struct.unpack(f"<{len(body) // 4}I", body)) & 0xFFFFFFFF)


def kl720_firmware():
    return {"fw_scpu": slot_image(0x1FFC0000, 128 << 10), "fw_ncpu": slot_image(0, 2 << 20)}


def kl520_firmware():
    return {
        "fw_scpu": program_image(0x10104000, 9001),
        "fw_ncpu": program_image(0, 5000),
        "fw_loader": slot_image(0x10102000, 88 << 10),
        "boot_spl": bench.stand_in("spl", 700),
    }


def saved(folder, images):
    for name, data in images.items():
        (folder / f"{name}.bin").write_bytes(data)
    return folder


def on_port(board, **options):
    if board.chip == "KL720":
        board.reset()
        options |= {"stub": bench.stub("KL720"), "flash_map": board.flash.layout.kind}
    return open_board(DirectLink(board), **options)


def on_usb(board, **options):
    return open_board("usb", backend=VirtualUsbBackend(board), **options)


@pytest.mark.parametrize("link", [on_port, on_usb])
@pytest.mark.parametrize("map_name", MAPS)
def test_a_model_is_named_read_and_verified_without_writing(map_name, link):
    chip = chip_of(map_name)
    nef, other = bulky(chip, 9000, count=2), bulky(chip, 9000, "other", count=2)
    virtual = bench.board(map_name, nef, strap="flash" if link is on_usb else "uart")
    virtual.flash.erase = virtual.flash.program = None
    with link(virtual) as board:
        info = board.info()
        assert (info.chip, info.flashed.ids) == (chip, (1, 2))
        assert info.flashed.size_bytes == len(km.load(nef).all_models)
        assert info.version == ("2.1.0, build 118" if link is on_usb else None)
        copy = km.load(board.read_model())
        assert (copy.fw_info, copy.all_models) == (km.load(nef).fw_info, km.load(nef).all_models)
        assert board.verify(nef) == []
        assert board.verify(other)
    damaged = bytearray(km.load(nef).all_models)
    damaged[5000] ^= 1
    virtual.flash.install(bytes(km.load(nef).fw_info), bytes(damaged))
    with link(virtual) as board:
        assert board.verify(nef) == [Mismatch("all_models.bin", 5000)]


def test_a_model_is_found_under_the_other_known_map():
    with on_port(bench.board("kl520-product", bulky("KL520", 100))) as board:
        assert (board.info().flash_map, board.info().flashed.ids) == ("kl520-product", (1,))


def test_kl520_firmware_goes_where_the_vendor_puts_it_and_an_image_copies_it(tmp_path):
    images, nef = kl520_firmware(), bulky("KL520", 9000)
    contents, first = plan_firmware(saved(tmp_path, images)), bench.board(holding=nef)
    with on_port(first) as board:
        assert board.info().firmware.startswith("none")
        board.write(contents)
        assert (board.info().firmware, board.verify(contents)) == ("KDP2, from flash", [])
        assert board.write(contents).written_units == 0
        image = board.read_flash(0, 4 << 20)
    places = {0: "boot_spl", 0x2000: "fw_loader", 0x41000: "fw_loader"}
    for address, name in {**places, 0x30000: "fw_scpu", 0x68000: "fw_ncpu"}.items():
        assert image[address:].startswith(images[name])
    assert (image[0x29000:0x29008], held(first, old=nef)) == (b"FLASH-BT", "old")

    second = bench.board(holding=bulky("KL520", 20_000, "other"))
    with on_port(second) as board:
        board.write(plan_image(image))
    assert second.flash.read(0, 4 << 20) == image
    assert not [*first.complaints, *second.complaints]


@pytest.mark.parametrize("link", [on_port, on_usb])
def test_cut_kl520_firmware_is_never_booted_half_written(tmp_path, link):
    old, rng, modes = kl520_firmware(), random.Random(0), set()
    new = {name: old[name][:8] + old[name][:7:-1] for name in ("fw_scpu", "fw_ncpu")}
    before, after = plan_firmware(saved(tmp_path, old)), plan_firmware(saved(tmp_path, new))
    for _ in range(8):
        virtual = bench.board(strap="flash" if link is on_usb else "uart")
        for region in before.regions:
            virtual.flash.program(region.address, region.data)
        with link(virtual) as board:
            virtual.injector.__init__(bench.Faults(power_cut=rng.randrange(28_000)))
            with pytest.raises(DeviceError):
                board.write(after)
        modes.add(mode := virtual.flash.read(0x29000, 8))
        if mode == b"FLASH-BT":
            assert virtual.flash.read(0x30000, 9001) == old["fw_scpu"]
        bench.mend(virtual)
        with link(virtual) as board:
            board.write(after)
            assert board.verify(after) == []
    assert b"USB-BT.." in modes


@pytest.mark.parametrize(
    ("map_name", "scpu", "ncpu", "record"),
    [("kl720-nand", 0x40000, 0x60000, 0x4A0000), ("kl720-nor", 0x8000, 0x28000, 0x449000)],
)
def test_kl720_firmware_goes_to_the_first_slot_and_that_boots(
    tmp_path, map_name, scpu, ncpu, record
):
    images, virtual = kl720_firmware(), bench.board(map_name)
    saved(tmp_path, {**images, "boot_spl": KL720_SPL, "boot_spl_nor": KL720_SPL})
    virtual.flash.program(record, struct.pack("<6I", 1, 2, 1, 1, 2, 1))  # as after a USB update
    with on_port(virtual) as board:
        board.write(plan_firmware(tmp_path, flash_map=map_name))
        assert board.info().firmware.startswith("in slot 0")
    for address, data in ((0, KL720_SPL), (scpu, images["fw_scpu"]), (ncpu, images["fw_ncpu"])):
        assert virtual.flash.read(address, len(data)) == data
    assert not virtual.complaints


def test_firmware_on_a_blank_flash_is_not_said_to_boot(tmp_path):
    contents = plan_firmware(saved(tmp_path, kl720_firmware()))
    with (
        on_port(bench.board("kl720-nand")) as board,
        pytest.warns(UserWarning, match="cannot boot"),
    ):
        board.write(contents)


@pytest.mark.parametrize("path", ["kdp2", "kdp"])
def test_a_kl720_on_usb_takes_firmware_into_its_other_slot(tmp_path, path):
    images, virtual = kl720_firmware(), booted("kl720-nand", path)
    with on_usb(virtual) as board:
        board.write(plan_firmware(saved(tmp_path, images)))
    assert virtual.flash.read(0x280000, 128 << 10) == images["fw_scpu"]
    assert virtual.flash.read(0x2A0000, 2 << 20) == images["fw_ncpu"]


def test_firmware_that_cannot_work_is_refused(tmp_path):
    good, scpu = kl520_firmware(), kl720_firmware()["fw_scpu"]
    for images, message in (
        ({"fw_scpu": good["fw_ncpu"], "fw_ncpu": good["fw_scpu"]}, "not firmware for the system"),
        ({"fw_scpu": good["fw_scpu"], "fw_ncpu": good["fw_scpu"]}, "not firmware for the second"),
        ({"fw_scpu": scpu[:-4]}, "not the 131072 of its slot"),
        ({"fw_scpu": scpu[:-1] + b"!"}, "damaged"),
    ):
        with pytest.raises(InputError, match=message):
            plan_firmware(saved(tmp_path, images))
    with pytest.raises(InputError, match="no KL520 or KL720 firmware"):
        plan_image(bulky("KL520", 9000))
    contents = plan_firmware(saved(tmp_path, {name: good[name] for name in ("fw_scpu", "fw_ncpu")}))
    for link, virtual in ((on_port, bench.board()), (on_usb, booted("kl520"))):
        with link(virtual) as board, pytest.raises(DeviceError, match="which the board lacks"):
            board.write(contents)
    with on_port(bench.board("kl720-nand")) as board, pytest.raises(InputError, match="planned"):
        board.write(contents)


def test_the_log_comes_from_the_uart_or_from_a_kl720s_usb():
    link = DirectLink(virtual := bench.board())
    virtual.reset("flash")
    assert "firmware 2.1.0 has started" in list(read_log(link, 1))[-1]
    assert "has started" in next(read_log("usb", backend=VirtualUsbBackend(booted("kl720-nand"))))
    with pytest.raises(UnsupportedError, match="prints on UART0"):
        next(read_log("usb", backend=VirtualUsbBackend(virtual)))


@pytest.fixture
def servers(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("old", "new"):
        (tmp_path / f"{name}.nef").write_bytes(bulky("KL520", 9000, name))
    with ExitStack() as stack:
        yield lambda board, *port: stack.enter_context(BoardServer(board, *port))


def test_every_board_of_a_command_is_served_although_one_fails(kneron, servers):
    boards = [booted("kl520"), booted("kl520", bad_block=0x301000), booted("kl520"), bench.board()]
    *dongles, wired = map(servers, boards)
    names = [part for each in dongles for part in ("--device", f"usb:virtual={each.usb_port}")]
    names += ["--port", wired.port_name]
    for command in (("flash", "new.nef", "--yes"), ("flash", "new.nef", "--verify")):
        rows = json.loads(kneron(*command, *names, "--json", status=1).stdout)["boards"]
        assert [row["ok"] for row in rows] == [True, True, False, True]
    assert [held(each, new=bulky("KL520", 9000)) for each in boards].count("new") == 3
    assert kneron("info", *names).stdout.count("In flash: model 1") == 4


def test_the_commands_find_the_only_port(kneron, servers, serial_ports, tmp_path):
    server = servers(bench.board(holding=bulky("KL520", 9000, "old")))
    serial_ports.append(SimpleNamespace(device=server.port_name, vid=0x0403))
    assert json.loads(kneron("info", "--json").stdout)["boards"][0]["flashed"]["ids"] == [1]
    kneron("read-flash", "--nef", "-o", "copy.nef")
    assert "Verified" in kneron("flash", "copy.nef", "--verify").stdout
    assert "all_models.bin from byte" in kneron("flash", "new.nef", "--verify", status=1).stderr
    kneron("read-flash", "--address", "0x301001", "--size", 99, "-o", "part.bin")
    assert (tmp_path / "part.bin").read_bytes() == km.load("old.nef").all_models[1:100]
    assert "not within" in kneron("read-flash", "--size", 1 << 30, "-o", "x", status=1).stderr
    assert not (tmp_path / "x").exists()


def test_firmware_and_images_are_written_only_after_a_yes(kneron, servers, tmp_path):
    saved(tmp_path, kl520_firmware())
    server = servers(bench.board())
    port = "--port", server.port_name
    refused = kneron("flash", "--firmware", ".", *port, input="n\n", status=1)
    assert ("Replace the FIRMWARE?" in refused.stderr, server.board.starts) == (True, 1)
    kneron("flash", "--firmware", ".", *port, input="y\n")
    kneron("read-flash", "--size", 1 << 20, "-o", "whole.img", *port)
    port = "--port", servers(bench.board()).port_name
    assert "WHOLE FLASH" in kneron("flash", "--image", "whole.img", *port, input="y\n").stderr
    kneron("flash", "--firmware", ".", "--verify", *port)


def test_a_host_that_comes_back_on_a_socket_finds_the_vendors_stub_gone(kneron, servers, tmp_path):
    (tmp_path / "stub.bin").write_bytes(bench.stub("KL520"))
    port = "--port", servers(bench.board(), 0).port_name, "--stub", "stub.bin"
    kneron("flash", "new.nef", "--yes", *port)
    kneron("flash", "new.nef", "--verify", *port)
    kneron("flash", "new.nef", "--verify", *port[:2])  # which first greets any running stub
