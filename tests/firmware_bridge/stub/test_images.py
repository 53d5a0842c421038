"""The images that we ship, in a CPU emulator."""

import subprocess
from contextlib import closing

import pytest

import kneron_mdl as km
from firmware_bridge import flash, plan_flash
from firmware_bridge.families import find_family
from firmware_bridge.stub import stub_image
from firmware_bridge.stub.__main__ import COMPILER_VERSION, build
from firmware_bridge.uart.stubs import connect_open_stub
from kneron_mdl.core import programmer as frames
from kneron_mdl.core import register_steps as steps
from kneron_mdl.core.kdp import words
from kneron_mdl.core.line import drain
from kneron_mdl.core.stub_npu import StubNpu
from tests.firmware_bridge import bench, recordings
from tests.firmware_bridge.stub.cpu import StubOnCpu

CHIPS = ("KL520", "KL720")
START_UP = {"KL520": ("start-up", "uart"), "KL720": ("bus", "power", "clocks", "resets", "uart")}
EFUSES = {"KL520": (0xC2200000,), "KL720": (0x30100000, 0x31B00000, 0x30080148, 0x3008014C)}


def on_cpu(chip, image=None, **options):
    return closing(StubOnCpu(bench.stock_board(chip, **options), image or stub_image(chip)))


def client_of(cpu):
    client = connect_open_stub(cpu, cpu.board.family, frames.BAUD)
    cpu.accesses[:] = [("idle",)]
    return client


@pytest.mark.parametrize("chip", CHIPS)
def test_the_source_rebuilds_the_image(program, chip):
    compiler = program("arm-none-eabi-gcc")
    rebuilt = build(find_family(chip))
    if subprocess.check_output([compiler, "-dumpversion"], text=True).strip() == COMPILER_VERSION:
        assert rebuilt == stub_image(chip)
    with on_cpu(chip, rebuilt) as new, on_cpu(chip) as shipped:
        assert new.accesses == shipped.accesses
        assert exchanges(new, chip) == exchanges(shipped, chip)


@pytest.mark.parametrize("chip", CHIPS)
@pytest.mark.parametrize("seed", range(3))
def test_the_writes_at_the_start_are_the_vendors(shared, chip, seed):
    with on_cpu(chip, seed=seed) as cpu:
        recordings.check_writes(cpu.accesses, recordings.phases(shared, chip, *START_UP[chip]))


@pytest.mark.parametrize("chip", CHIPS)
def test_the_writes_for_the_ddr_are_the_vendors(shared, chip):
    names = ("clock-select", "ddr", "npu-reset")
    with on_cpu(chip) as cpu:
        registers = cpu.board.family.registers
        StubNpu(client_of(cpu), registers).prepare(registers.DDR + 0x10000)
        own = [each for each in cpu.accesses[1:] if each[1] != registers.NPU]  # but for the probe
        recordings.check_writes(own, recordings.phases(shared, chip, *names))


def test_the_writes_for_the_flash_are_the_vendors(shared):
    data = bytes(range(1, 9))
    with on_cpu("KL520") as cpu:
        client = client_of(cpu)
        for name, action in {
            "init": lambda: client.run_steps(cpu.board.family.registers.FLASH_START, "start"),
            "id": client.flash_id,
            "read": lambda: client.read(0x28000, 24),
            "erase": lambda: client.erase(0x300000),
            "program": lambda: client.write(0x300000, data),
            "erase-high": lambda: client.erase(0x1300000),
            "program-high": lambda: client.write(0x1300000, data),
        }.items():
            cpu.accesses[1:] = []
            action()
            recordings.check_writes(
                cpu.accesses[1:], recordings.phases(shared, "KL520", f"flash-{name}")
            )
        assert client.read(0x300000, 9) == client.read(0x1300000, 9) == data + b"\xff"


def test_the_image_flashes_across_16_mib_and_runs_the_model_from_there():
    nef = bench.runnable("KL520")
    plan = plan_flash(nef, info_address=(16 << 20) - 0x2000)
    with on_cpu("KL520") as cpu:
        assert flash(plan, cpu).written_units > 1
        assert cpu.board.flash.read(0xFFF000, len(plan.image.all_models)) == plan.image.all_models
        options = {"link": cpu, "model": "flash", "address": 0xFFF000}
        with km.Session(nef, device="uart", device_options=options) as session:
            bench.check_against_simulator(session, nef)
        assert not cpu.controller.long
        assert not cpu.board.complaints


@pytest.mark.filterwarnings("ignore:.*experimental")
def test_the_image_runs_a_kl720_model():
    nef = bench.runnable("KL720")
    with on_cpu("KL720") as cpu, km.Session(nef, device="uart", device_options={"link": cpu}) as s:
        bench.check_against_simulator(s, nef)


def exchanges(link, chip):
    """The replies to requests of every kind, sound, forbidden and damaged."""
    family = find_family(chip)
    ddr, end = family.registers.DDR, family.registers.DDR + family.registers.DDR_BYTES
    start = (
        family.registers.DDR_FIRST
        + family.registers.DDR_START
        + (family.registers.FLASH_START or b"")
    )
    ask = frames.request
    requests = [
        *(ask(code) for code in (frames.NO_OP, frames.INFO, frames.IDENTIFY, frames.NOTE, 0x7777)),
        *(ask(code, ddr, 4) for code in (frames.ERASE_CHIP, frames.RUN, frames.MEMORY_CLEAR)),
        *(ask(frames.NOTE, value) for value in (5, 0)),
        ask(frames.STEPS, data=start),
        *(
            ask(frames.STEPS, data=data)
            for data in (bytes(15), words(5, 0, 0, 0), steps.delay(10**7))
        ),
        ask(frames.MEMORY_WRITE, ddr + 8, data=b"12345678"),
        *(ask(frames.MEMORY_WRITE, at, data=bytes(8)) for at in (ddr + 1, ddr - 4, end - 4)),
        ask(frames.MEMORY_WRITE, family.registers.NPU, data=bytes(4)),
        *(ask(frames.MEMORY_READ, ddr, size) for size in (24, 3, 0)),
        *(ask(frames.MEMORY_READ, family.stub_address + 32, size) for size in (12, 36)),
        *(ask(frames.CHECKSUM, at, size) for at, size in ((ddr + 9, 301), (ddr, 0xFFFFFFFF))),
        ask(frames.FLASH_ID),
        *(ask(frames.WRITE, at, data=bytes(range(251)) * 2) for at in (0x3000, 0x3002, 32 << 20)),
        ask(frames.READ, 0x31F1, 9),
        *(ask(frames.FLASH_CHECKSUMS, 0x2FFF, size) for size in (4500, 0x10001)),
        *(ask(frames.ERASE_UNIT, at, size) for at, size in ((0, 0x10001), (0x1FFF000, 0x1001))),
        *(
            ask(frames.FLASH_TO_MEMORY, at, data=words(0x3004, 8))
            for at in (ddr, family.stub_address)
        ),
        ask(frames.MEMORY_READ, ddr, 8),
        ask(frames.ERASE_UNIT, 0x3FFF, 1),
        ask(frames.READ, 0x3000, 4),
        ask(frames.WRITE, 0x4F00, data=bytes(512)),
        ask(frames.ERASE_UNIT, 0x3000, 0x2000),
        ask(frames.READ, 0x4FFC, 8),
        ask(frames.NO_OP)[:-1] + b"\1",
        b"xx" + ask(frames.NO_OP)[2:],
    ]
    replies = []
    for request in requests:
        link.write(request)
        replies.append(frames.find_reply(link.poll(0.2))[0])
    return replies


@pytest.mark.parametrize("chip", CHIPS)
def test_the_virtual_stub_answers_as_the_image_does(chip):
    with on_cpu(chip) as cpu:
        replies = exchanges(cpu, chip)
    assert exchanges(bench.with_open_stub(bench.stock_board(chip)), chip) == replies
    assert {code for code, _ in replies} == {
        frames.DATA,
        frames.ACK,
        frames.BAD_CRC,
        frames.REFUSED,
    }


@pytest.mark.parametrize("chip", CHIPS)
def test_no_request_reaches_an_efuse_or_the_power_control(chip):
    with on_cpu(chip) as cpu:
        client = client_of(cpu)
        harmless = cpu.board.family.registers.NPU_RESET
        for address in (*EFUSES[chip], 0xC2300008, 0x30000008, 0xA000000C, cpu.uart, 0xE000ED0C):
            for attempt, arguments in (
                (client.read_memory, (address, 4)),
                (client.write_memory, (address, bytes(4))),
                (client.memory_holds, (address, bytes(4))),
                (client.run_steps, (harmless + steps.write(address, 1), "steps")),
            ):
                with pytest.raises(km.DeviceError, match="refused"):
                    attempt(*arguments)
        assert cpu.accesses == [("idle",)]


def test_a_frame_ends_by_its_length_and_every_wait_ends():
    with on_cpu("KL520", stuck_ddr=True) as cpu:
        frame = frames.request(frames.NO_OP)
        cpu.write(frame[:9])
        assert cpu.poll(0.06) == b""
        cpu.write(frame[9:])
        assert drain(cpu, 0.01) == frames.reply(frames.ACK)
        cpu.write(frame[:9])
        assert cpu.poll(0.6) == frames.reply(frames.BAD_CRC)
        with pytest.raises(km.DeviceError, match="0xc3200004 never became 0x100"):
            StubNpu(client_of(cpu), cpu.board.family.registers).prepare(0x60001000)


@pytest.mark.parametrize(("baud", "divisor"), [(921600, 2), (115200, 16)])
def test_the_image_starts_at_the_rate_that_it_was_given(baud, divisor):
    with on_cpu("KL720", stub_image("KL720", baud)) as cpu:
        assert cpu.board.bus.registers.stored[cpu.uart] == divisor
