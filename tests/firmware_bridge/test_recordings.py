"""Both our ends against what the vendor's programs sent and the vendor's stubs answered."""

import struct
from dataclasses import replace

import pytest
import usb.core

from firmware_bridge.kdp_client import KdpClient
from firmware_bridge.model_image import ModelImage
from firmware_bridge.uart import rom
from firmware_bridge.uart.kdp_channel import UartChannel
from firmware_bridge.usb import boot as usb_boot
from firmware_bridge.usb.kdp2_client import Kdp2Client
from firmware_bridge.usb.kdp_channel import UsbChannel
from firmware_bridge.virtual import DirectLink
from firmware_bridge.virtual.usb_backend import VirtualUsbBackend
from kneron_mdl.core import kdp, kdp2, programmer, xmodem
from kneron_mdl.core.errors import DeviceError
from kneron_mdl.core.kdp import word, words
from kneron_mdl.core.stub_client import Programmer
from tests.firmware_bridge import bench, recordings
from tests.firmware_bridge.bench import stand_in
from tests.firmware_bridge.recordings import RecordedLink, RecordedUsb

MODELS = {"KL520": ("kl520_ssd_fd_lm", 32), "KL720": ("kl720_fdfr", 3)}
# Of all_models.bin. The KL520's recording is of a slightly smaller build of the same models.
RECORDED_BYTES = {"KL520": 1076064, "KL720": 3452824}
RGBA_RAW = 0x90000000


def started(shared, name):
    link = RecordedLink(recordings.load(shared, name))
    rom.start_program(link, "KL720", stand_in("helper", 300))
    client = Programmer(link, 0)
    client.greet()
    return link, client


def check_tensor(nodes):
    (node,) = nodes
    assert (node.shape, node.radix, node.scale) == ((2, 1, 3), 4, 1.0)
    assert struct.unpack("3b13x3b13x", node.data) == (1, 2, -3, 4, -5, 6)


@pytest.mark.parametrize(("name", "size"), [("nand_partition", 5000), ("write_retry", 64)])
def test_our_programmer_sends_the_vendors_bytes(shared, name, size):
    link, client = started(shared, f"kl720_{name}")
    payload = stand_in("payload", size)
    client.erase(0x560000)
    client.write(0x560000, payload)
    assert client.read(0x560000, size) == payload
    assert not link.lines


def test_where_the_vendor_gives_up_silently_we_go_on_trying_and_then_fail(shared):
    link, client = started(shared, "kl720_write_gives_up")
    client.erase(0x560000)
    link.lines = link.lines[:2] * 8
    with pytest.raises(DeviceError, match="write at 0x560000 failed 8 times"):
        client.write(0x560000, stand_in("payload", 64))


def test_our_ram_writes_are_the_vendors(shared):
    lines = recordings.load(shared, "kl520_ram_boot")
    # That program fills the last block with zeros; the fill has no meaning.
    link = RecordedLink(lines)
    rom.start_program(link, "KL520", stand_in("helper", 300) + b"\x1a" + bytes(83))
    client = Programmer(link, 0)
    client.greet()
    client.write(0x10102000, stand_in("scpu", 8192))
    client.write(0x28000000, stand_in("ncpu", 256))
    client.run(0x10102000)
    assert not any(line.to_device for line in link.lines)


def test_our_kdp_client_on_a_uart_sends_the_vendors_bytes(shared):
    lines = recordings.load(shared, "kl520_dme_uart_framing")
    link = RecordedLink(lines)
    client = KdpClient(UartChannel(link), "KL520")
    assert client.kn_number() == 0x12345678
    client.exchange(kdp.MEMORY_WRITE, words(0x60000000, 4) + b"\1\2\3\4")
    assert client.exchange(kdp.MEMORY_READ, words(0x60000000, 4))[8:] == b"\1\2\3\4"
    client.dme_start(lines[8].data[12:-4], stand_in("all_models", 5008))
    client.dme_configure(kdp.dme_configuration(19, 1, 8, 8, 4, RGBA_RAW))
    reply = client.exchange(kdp.DME_IMAGE, kdp.dme_image(256, 19), stand_in("image", 256))
    assert word(reply, 2) == 56
    assert not link.lines


def test_our_kdp_client_on_usb_sends_the_vendors_bytes(shared):
    lines = recordings.load(shared, "kl520_kdp_usb")
    link = RecordedUsb("KL520", lines, "kdp")
    client = KdpClient(UsbChannel(link), "KL520")
    assert client.kn_number() == 0x12345678
    client.dme_start(lines[4].data[12:], stand_in("all_models", 5008))
    client.dme_configure(kdp.dme_configuration(19, 1, 8, 8, 4, RGBA_RAW))
    check_tensor(client.dme_infer(19, stand_in("image", 256)))
    client.exchange(kdp.DME_POLL, words(1, 0))
    assert client.model_ids(in_ddr=True) == [19]
    assert client.model_crc(in_ddr=True) == 0xCAFEF00D
    client.isi_start(kdp.isi_start(6, 2048, 8, 8, RGBA_RAW), 19)
    check_tensor(client.isi_infer(7, stand_in("image", 256)))
    client.reset(kdp.RESET_PROTOCOL)
    assert not link.lines


def real_image(corpus, chip):
    return ModelImage.of(next((corpus / MODELS[chip][0]).glob("*.nef")))


@pytest.mark.parametrize("chip", MODELS)
def test_our_kdp2_client_sends_the_vendors_bytes(shared, corpus, chip):
    link = RecordedUsb(chip, recordings.load(shared, f"{chip.lower()}_kdp2_usb"))
    client, image, model_id = Kdp2Client(link), real_image(corpus, chip), MODELS[chip][1]
    image = replace(image, all_models=image.all_models[: RECORDED_BYTES[chip]])
    if chip == "KL520":
        usb_boot.load_kl520(link, stand_in("scpu", 1024), stand_in("ncpu", 256))
    info = client.system_info() if chip == "KL520" else client.connect()
    assert (info.kn_number, info.version, info.build) == (0x12345678, (2, 1, 0), 118)
    assert client.loaded_info() is None
    client.send_model(image)
    output_bytes = max(entry.segments["output"].size for entry in image.info.entries)
    client.prepare_queues(1, 200 * 208 * 4, output_bytes, 8)
    header = kdp2.image_job(7, model_id, 256, (8, 8, 2, 2, 0x0D, 1))
    check_tensor(client.infer([(header, stand_in("image", 256))]))
    check_tensor(client.infer([(kdp2.data_job(8, model_id, 1024), stand_in("tensor", 1024))]))
    client.write_flash(image, reboot=True)
    link.control(kdp2.EMPTY_QUEUES)
    assert not link.lines


def answers(link, request, baud):
    link.set_baud(baud)
    link.write(request)
    heard = b""
    while data := link.poll(0.001):
        heard += data
    return heard


@pytest.mark.parametrize(
    "name",
    [
        *("kl720_flash_info", "kl720_chip_erase", "kl720_nand_partition", "kl720_whole_image"),
        *("kl720_nor_partition_vendor_bug", "kl520_ram_boot"),
    ],
)
def test_the_virtual_board_answers_the_vendors_flash_programs(shared, name):
    menu, *lines = recordings.load(shared, name)
    board = bench.board(
        "kl520" if "520" in name else "kl720-nor" if "nor" in name else "kl720-nand"
    )
    if "bug" in name:  # the recorded flash held zeros, which one erase leaves in the second sector
        board.flash.program(0x4CB000, bytes(8192))
    link = DirectLink(board)
    assert link.poll(1).lstrip(b"\0") == menu.data.lstrip(b"\0")
    found = [answers(link, line.data, line.fields["baud"]) for line in lines if line.to_device]
    recorded = [line.data for line in lines if not line.to_device and line.data != b"ready\r\n"]
    assert b"".join(found) == b"".join(recorded)


@pytest.mark.parametrize("stub", ["kl720-nand", "kl720-nor", "kl520-minion"])
def test_the_virtual_stub_answers_as_the_real_ones(shared, stub):
    cases = [
        row for row in recordings.rows(shared, "stub_handlers_emulated") if row["stub"] == stub
    ]
    assert len(cases) == 11
    for case in cases:
        is_minion = stub == "kl520-minion"
        board = bench.board("kl520" if is_minion else stub, ram_loader=is_minion)
        link = DirectLink(board)
        rom.start_program(link, board.chip, bench.stub(board.chip))
        board.flash.program(0x560000, b"\xde\xad\xbe\xef")
        board.memory.write(0x10104000, b"\xde\xad\xbe\xef")
        events = []
        board.send = lambda data, log=events: log.append(data.hex())
        labels = {"erase": "<erase>", "erase_all": "<chip>", "program": "<prog>", "read": "<read>"}
        for method, label in labels.items():
            result = board.flash.read(0x560000, 4) if method == "read" else None
            setattr(board.flash, method, lambda *_, e=events, t=label, r=result: e.append(t) or r)
        answers(link, bytes.fromhex(case["request"]), programmer.BAUD)
        assert events == case["events"], case["case"]


@pytest.mark.filterwarnings("ignore:fw_info.bin has the unusual size")
def test_the_virtual_board_answers_the_vendors_kdp_on_a_uart(shared):
    link = DirectLink(bench.board(strap="flash"))
    link.poll(1)
    lines = recordings.load(shared, "kl520_dme_uart_framing")
    found = [answers(link, line.data, kdp.BAUD) for line in lines[::2]]
    assert found[:-1] == [line.data for line in lines[1:-1:2]]
    # The recorded model is random bytes, which only a script can pretend to run.
    assert kdp.parse(found[-1]) == (kdp.DME_IMAGE, words(kdp.BAD_IMAGE, 0))


def replay_on_usb(board, lines):
    """The board's answer for each recorded one."""
    backend, found = VirtualUsbBackend(board), []
    for line in lines:
        device = usb.core.find(backend=backend)
        if line.fields["ep"] == "control-setup":
            device.ctrl_transfer(*struct.unpack("<BBHH2x", line.data))
        elif line.to_device:
            device.write(0x02, line.data)
        else:
            found.append(bytes(device.read(0x81, 1 << 20)))
    return found


def test_the_virtual_board_answers_the_vendors_kdp_on_usb(shared):
    board = bench.board(strap="flash", firmware="kdp", holding=bench.runnable("KL520"))
    calls = "report_sys_status get_kn_number start_dme dme_configure get_model_info"
    notes = [f"kdp_{call}" for call in (*calls.split(), "start_isi_mode", "reset_sys")]
    lines = recordings.load(shared, "kl520_kdp_usb", *notes)
    found = replay_on_usb(board, lines)
    assert found == [line.data for line in lines if not line.to_device]


@pytest.mark.parametrize("chip", MODELS)
def test_the_virtual_board_answers_the_vendors_kdp2(shared, corpus, chip):
    image = real_image(corpus, chip)
    omitted = bytearray(2 * (image.fw_info + image.all_models))
    lines, size = [], len(image.all_models)
    for line in recordings.load(shared, f"{chip.lower()}_kdp2_usb")[:-1]:
        count = line.fields.get("omitted", 0)
        count += size - RECORDED_BYTES[chip] if count > 1000 else 0
        head = line.data.replace(words(RECORDED_BYTES[chip]), words(size))
        lines.append(replace(line, data=head + omitted[:count]))
        del omitted[:count]
    board = bench.board("kl520" if chip == "KL520" else "kl720-nand")
    board.reset("usb" if chip == "KL520" else "flash")
    info, model, loaded, ddr, picture, tensor, ready, stored = replay_on_usb(board, lines)
    recorded = [line.data for line in lines if not line.to_device]
    assert [info, model, loaded, ready] == [recorded[n] for n in (0, 1, 2, 6)]
    assert (ddr[:8], ddr[12:], stored[:12]) == (recorded[3][:8], bytes(4), recorded[7][:12])
    if chip == "KL520":  # only the script takes a picture of 8 x 8
        assert word(picture, 3) == kdp2.PICTURE_TOO_SMALL
    else:
        assert kdp2.parse_result(picture, kdp2.IMAGE_JOB)[:2] == (word(recorded[4], 82), 7)
    assert word(tensor, 3) == kdp2.WRONG_SIZE  # 1024 bytes are not this model's input
    assert bench.held(board, it=next((corpus / MODELS[chip][0]).glob("*.nef"))) == "it"
    assert not board.complaints


def test_the_frames_that_we_never_send_are_still_the_vendors(shared):
    info = recordings.load(shared, "kl720_flash_info")[-2]
    erase = recordings.load(shared, "kl720_chip_erase")[-3]
    info.check(programmer.request(programmer.INFO))
    erase.check(programmer.request(programmer.ERASE_CHIP))
    assert xmodem.block(b"\xde\xad\xbe\xef", 0)[-2:] == b"\x34\x68"
