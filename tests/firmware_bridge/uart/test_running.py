"""`--device uart`: a model on a board without firmware."""

import math
import time
from contextlib import nullcontext
from dataclasses import replace

import pytest

import kneron_mdl as km
from firmware_bridge import flash, plan_flash
from firmware_bridge.families import find_family
from firmware_bridge.stub import stub_image
from firmware_bridge.virtual import DirectLink
from firmware_bridge.virtual.boot_rom import XmodemReceiver
from kneron_mdl import parser
from kneron_mdl.core import programmer, register_steps
from kneron_mdl.core.errors import DeadlineError, DeviceError, Error, InputError
from kneron_mdl.core.kdp import words
from kneron_mdl.core.stub_npu import StubNpu
from tests.firmware_bridge import bench, recordings
from tests.firmware_bridge.bench import check_against_simulator, on_uart, runnable, stock_board
from tests.npu_sim import kl720_streams

pytestmark = pytest.mark.filterwarnings("ignore:.*(experimental|press reset)")

ROUTES = {
    "KL520": ("KL520", {}),
    "KL720": ("KL720", {}),
    "minions": ("KL520", {"stub": bench.stub("KL520")}),
}
each_route = pytest.mark.parametrize(("chip", "options"), ROUTES.values(), ids=ROUTES)


def with_knots(chip):
    return (
        bench.upsampling() if chip == "KL520" else parser.build_nef([kl720_streams.with_knots()[0]])
    )


@each_route
@pytest.mark.parametrize("make", [runnable, with_knots])
def test_the_outputs_are_the_simulators(chip, options, make):
    board, nef = stock_board(chip), make(chip)
    with on_uart(board, nef, **options) as session:
        assert bool(session.model.cpu_knots) == (make is with_knots)
        check_against_simulator(session, nef)
    assert not board.complaints


def test_the_kl720_says_that_it_is_experimental():
    with pytest.warns(UserWarning, match="KL720 without firmware is experimental"):
        on_uart(stock_board("KL720"), runnable("KL720")).close()


def test_a_second_session_needs_no_reset_and_sends_only_what_differs():
    board, first, second = stock_board("KL520"), runnable("KL520"), runnable("KL520", seed=1)
    on_uart(board, first).close()
    starts, traffic = board.starts, board.injector.traffic_bytes
    with on_uart(board, first) as session:
        assert board.injector.traffic_bytes - traffic < len(first) / 2
        check_against_simulator(session, first)
    with on_uart(board, second) as session:
        check_against_simulator(session, second)
    assert board.starts == starts
    assert not board.complaints


def test_the_board_copies_a_flashed_model_and_never_another():
    board, nef = stock_board("KL520"), runnable("KL520")
    flash(plan_flash(nef), DirectLink(board))
    traffic = board.injector.traffic_bytes
    with on_uart(board, nef, model="flash") as session:
        assert board.injector.traffic_bytes - traffic < len(nef) / 2
        check_against_simulator(session, nef)
    with pytest.raises(DeviceError, match="flash does not hold this file"):
        on_uart(board, runnable("KL520", seed=1), model="flash")


def as_steps(rows):
    kinds = {"write": 0, "modify": 1, "wait": 2, "delay": 3}
    return b"".join(
        words(kinds[r["op"]], r.get("address", 0), r.get("mask", 0), r.get("value", r.get("us")))
        for r in rows
        if r["op"] != "read"
    )


@pytest.mark.parametrize("chip", ["KL520", "KL720"])
def test_the_hosts_tables_are_the_recordings_with_their_waits_and_delays(shared, chip):
    ours = find_family(chip).registers
    assert (
        as_steps(recordings.phases(shared, chip, "clock-select", "ddr"))
        == ours.DDR_FIRST + ours.DDR_START
    )
    for name, table in {
        "npu-reset": ours.NPU_RESET,
        "npu-enable": ours.NPU_ENABLE,
        "flash-init": ours.FLASH_START,
    }.items():
        assert (table or b"") == as_steps(recordings.phases(shared, chip, name))


def end_runs_with(board, status, after_s=0):
    """Replace the NPU's work by a wait on the board's clock, and an interrupt."""
    npu, due = board.bus.npu, {}

    def work(seconds):
        if npu._busy and board.now >= due.setdefault(npu.runs, board.now + after_s):
            npu._end(status)

    npu.work = work


def watch_bus(board):
    """Every address that is touched, and the writes to registers in the form of `check_writes`."""
    bus, touched, writes = board.bus, [], []
    read, write = bus.read, bus.write

    def noting_read(address, size):
        touched.append((address, size))
        return read(address, size)

    def noting_write(address, data):
        touched.append((address, len(data)))
        if not bus.in_ddr(address, len(data)):
            writes.append(
                ("write", address, bus.registers.read(address), int.from_bytes(data, "little"))
            )
        write(address, data)

    bus.read, bus.write = noting_read, noting_write
    return touched, writes


@each_route
def test_a_real_model_gets_the_recorded_writes_and_no_other_address(shared, chip, options):
    path = {
        "KL520": "oracle/encrypted/fashion_plain.nef",
        "KL720": "corpus/kl720_regnetx/models_720.nef",
    }[chip]
    board = stock_board(chip)
    touched, writes = watch_bus(board)
    end_runs_with(board, 0x81)  # the numbers do not matter here
    with on_uart(board, shared / path, **options) as session:
        recordings.check_writes(
            writes[: len(writes) - 2 * (chip == "KL520")],  # the probe is ours
            recordings.phases(shared, chip, "clock-select", "ddr", "npu-reset"),
        )
        writes.clear()
        session.run_raw(*bench.noise(session))
    names = ("npu-reset", "npu-enable", "npu-start", "npu-acknowledge")
    recordings.check_writes(writes, recordings.phases(shared, chip, *names))
    recorded = {
        int(row.get("address", "0"), 16)
        for row in recordings.rows(shared, f"{chip.lower()}_registers")
    }
    ddr = {"KL520": range(0x60000000, 0x64000000), "KL720": range(0x80000000, 0x88000000)}[chip]
    for address, size in touched:
        assert (address in recorded and size == 4) or (address in ddr and address + size - 1 in ddr)


@pytest.mark.parametrize(
    ("steps", "message"),
    [
        (register_steps.write(0xC2200000, 1), "not among the allowed"),
        (register_steps.write(0xC2380080, 0x10008000), "not what the vendor writes"),
        (register_steps.write(0xC3200104, 0xFF00), "not what the vendor writes"),
        (register_steps.write(0x60000000, 1), "before it had been started"),
    ],
    ids=["eFuse", "no mask", "out of order", "DDR"],
)
def test_the_virtual_board_falls_silent_at_any_other_access(steps, message):
    board = stock_board("KL520")
    client = bench.with_ram_loader(board)
    client.run_steps(board.family.registers.DDR_FIRST, "start")
    with pytest.raises(DeviceError, match="stopped answering"):
        client.run_steps(steps, "steps")
    assert message in board.complaints[0]


@each_route
@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ({"stuck_ddr": True}, "start of the DDR did not finish.*press reset"),
        ({"no_npu": True}, "out of this CPU's reach, so nothing was started"),
        ({"blank_npu": True}, "out of this CPU's reach.* reads 0x0"),
        ({"ddr_bytes": 4096}, "DDR failed its test"),
        ({"npu_error": True}, "INT = 0x100 and RUN"),
        ({"npu_hang": True}, "did not finish segment 0"),
    ],
)
def test_each_fault_is_an_error_that_names_it(chip, options, fault, message):
    board, nef = stock_board(chip, **fault), runnable(chip)
    with pytest.raises(DeviceError, match=message), on_uart(board, nef, **options) as session:
        session.run_raw(*bench.noise(session))
    assert board.bus.npu.runs == ("npu_error" in fault or "npu_hang" in fault)
    assert board.now < 90


@each_route
@pytest.mark.parametrize("run_s", [0, 2])
@pytest.mark.parametrize("status", [0x81, 0x181, 0x2081, 0x2181, 0x83])
def test_a_short_and_a_long_run_are_judged_and_acknowledged_alike(chip, options, run_s, status):
    board = stock_board(chip)
    end_runs_with(board, status, run_s)
    _, writes = watch_bus(board)
    is_sound = status in (0x81, 0x2081)  # the KL520 has no bit 13, and the KL720's is harmless
    outcome = nullcontext() if is_sound else pytest.raises(DeviceError, match=f"INT = {status:#x}")
    with on_uart(board, runnable(chip), **options) as session, outcome:
        session.run_raw(*bench.noise(session))
    interrupts = board.family.registers.INTERRUPTS
    assert [new for _, at, _, new in writes if at == interrupts and new != 0xFFFF] == [status]


def test_an_inference_takes_one_request_besides_those_for_its_data():
    link, nef = DirectLink(stock_board("KL520")), runnable("KL520")
    with km.Session(nef, device="uart", device_options={"link": link}) as session:
        write, sent = link.write, []
        link.write = lambda frame: sent.append(programmer.parse_request(frame)[0]) or write(frame)
        link.board.bus.npu.work = lambda _, work=link.board.bus.npu.work: work(math.inf)
        session.run_raw(*bench.noise(session))
    writing, reading = [programmer.MEMORY_WRITE, programmer.CHECKSUM], [programmer.MEMORY_READ] * 2
    assert sent == [*writing, programmer.STEPS, *reading]


def test_a_ddr_of_32_mib_serves_only_a_model_that_fits():
    nef = runnable("KL520")
    with on_uart(stock_board("KL520", ddr_bytes=32 << 20), nef) as session:
        check_against_simulator(session, nef)
    board = stock_board("KL520", ddr_bytes=32 << 20)
    npu = StubNpu(bench.with_ram_loader(board), board.family.registers)
    npu.prepare(0x62000000)
    with pytest.raises(DeviceError, match="DDR failed its test"):
        npu.prepare(0x62000010)


def test_the_user_may_override_the_probe_of_a_kl520_only():
    on_uart(stock_board("KL520", blank_npu=True), runnable("KL520"), probe="no").close()
    with pytest.raises(DeviceError, match="reach"):
        on_uart(stock_board("KL720", blank_npu=True), runnable("KL720"), probe="no")


@each_route
def test_after_a_lost_reply_to_run_the_inference_starts_again(chip, options):
    board, nef = stock_board(chip, lost_run_reply=True), with_knots(chip)
    with on_uart(board, nef, **options) as session:
        check_against_simulator(session, nef)
        assert board.bus.npu.runs == 3 + 2 * (1 + len(session.model.cpu_knots))
    assert not board.complaints


def test_the_start_of_the_ddr_is_never_repeated_without_a_reset():
    board, nef = stock_board("KL520"), runnable("KL520")
    done = programmer.reply(programmer.DATA, words(len(board.family.registers.DDR_START) // 16))
    board.injector.spoil = lambda data: b"" if data == done else data
    with pytest.raises(DeviceError, match="was lost; press reset"):
        on_uart(board, nef)
    with pytest.raises(DeviceError, match="press reset"):
        on_uart(board, nef)
    assert not board.complaints


@each_route
def test_a_noisy_or_cut_line_gives_the_right_outputs_or_an_error(chip, options):
    nef, right = with_knots(chip), 0
    noise = [
        dict.fromkeys(("lose", "corrupt", "stray"), 1e-4) | {"nak": 0.03, "seed": n}
        for n in range(5)
    ]
    cuts = [{kind: at} for kind in ("silence", "power_cut") for at in range(2000, 20_000, 6000)]
    for fault in (*noise, *cuts):
        try:
            with on_uart(stock_board(chip, **fault), nef, **options) as session:
                check_against_simulator(session, nef)
            right += "seed" in fault
        except DeviceError:
            pass
    assert right >= 3


def test_a_timeout_holds_and_the_session_goes_on():
    board, nef = stock_board("KL520", paced=True), runnable("KL520")
    link = DirectLink(board)
    with km.Session(nef, device="uart", device_options={"link": link}) as session:
        poll = link.poll
        link.poll = lambda seconds, expected=1: time.sleep(0.002) or poll(seconds, expected)
        start = link.now()
        with pytest.raises(DeadlineError):
            session.run_raw(*bench.noise(session), timeout=0.008)
        assert link.now() - start <= 0.008 + 1e-6
        link.poll = poll
        check_against_simulator(session, nef)
    assert not board.complaints


def test_ctrl_c_inside_any_frame_leaves_the_session_usable():
    board, nef = stock_board("KL520"), bench.upsampling()
    link = DirectLink(board)
    write = link.write
    with km.Session(nef, device="uart", device_options={"link": link}) as session:
        for frame in range(8):  # input, checksum, start; the knot's three; resumption, output
            count = iter(range(99))

            def cut(data, frame=frame, count=count):
                if next(count) == frame:
                    write(data[: len(data) - 2 * (frame % 3 == 0)])
                    raise KeyboardInterrupt
                write(data)

            link.write = cut
            with pytest.raises(KeyboardInterrupt):
                session.run_raw(*bench.noise(session, 1))
            link.write = write
            check_against_simulator(session, nef)


@pytest.mark.parametrize(
    "last_words",
    [
        programmer.request(programmer.MEMORY_WRITE, 0x60000000, data=bytes(4096))[:100],
        programmer.request(programmer.ERASE_UNIT, 0x400000, 0x10000),
        programmer.request(programmer.STEPS, data=register_steps.wait(0x30FF0150, 1, 1)),
    ],
    ids=["half a frame", "erasing", "waiting"],
)
def test_a_host_straight_after_an_interrupted_one_needs_no_reset(last_words):
    board, nef = stock_board("KL520", erase_s=0.06), runnable("KL520")
    flash(plan_flash(nef), DirectLink(board))
    on_uart(board, nef).close()
    starts = board.starts
    board.receive(last_words, board.now)
    with on_uart(board, nef) as session:
        check_against_simulator(session, nef)
    assert (board.starts, list(board.complaints)) == (starts, [])


def test_the_chip_comes_from_the_rom_before_anything_is_sent():
    nef, other, bare = runnable("KL520"), stock_board("KL720"), stock_board("KL520")
    with pytest.raises(DeviceError, match="board is a KL720"):
        on_uart(other, nef)
    bare.run(XmodemReceiver(bare))
    with pytest.raises(DeviceError, match="does not say which chip"):
        on_uart(bare, nef)
    assert (other.starts, bare.starts) == (1, 2)
    with pytest.raises(DeviceError, match="wrong boot strap"):
        on_uart(stock_board("KL520", strap="flash"), nef)
    bench.with_open_stub(other)
    with pytest.raises(DeviceError, match="board is a KL720"):
        on_uart(other, nef)


def test_an_unsafe_model_is_refused_before_the_board_hears_anything():
    loaded = km.load(runnable("KL520"))
    model = loaded.models[0]
    small = {
        name: replace(s, size=min(s.size, 16)) if name in ("work", "output") else s
        for name, s in model.segments.items()
    }
    work, commands = model.segments["work"], model.segments["commands"]
    over_commands = {"work": replace(work, size=commands.end - work.address)}
    below_ddr = {"cpu": replace(work, address=0x5FFF0000, size=16)}
    for changes, message in (
        ({"encrypted": True}, "encrypted"),
        ({"segments": small}, "outside"),
        ({"segments": {**model.segments, **over_commands}}, "overwrite its own commands"),
        ({"segments": {**model.segments, **below_ddr}}, "outside the KL520's DDR"),
    ):
        board = stock_board("KL520")
        with pytest.raises(Error, match=message):
            on_uart(board, replace(loaded, models=(replace(model, **changes),)))
        assert board.starts == 1


@pytest.mark.parametrize("baud", [460800, 115200])
def test_a_lower_rate_serves_a_poor_adapter(baud):
    board, nef = stock_board("KL520", paced=True), runnable("KL520")
    flash(plan_flash(nef, baud=baud), DirectLink(board))
    with on_uart(board, nef, baud=baud, model="flash") as session:
        check_against_simulator(session, nef)
    assert board.program.baud == baud


@pytest.mark.parametrize(
    ("chip", "options", "message"),
    [
        ("KL520", {"baud": 9600}, "one of 921600"),
        ("KL520", {"baud": 115200, "stub": bench.stub("KL520")}, "only at 921600"),
        ("KL520", {"stub": stub_image("KL720")}, "stub is for the KL720"),
        ("KL720", {"stub": bench.stub("KL720")}, "no stub of the vendor's"),
        ("KL720", {"model": "flash"}, "cannot read the flash"),
    ],
)
def test_options_that_cannot_work_are_refused(chip, options, message):
    with pytest.raises(InputError, match=message):
        on_uart(stock_board(chip), runnable(chip), **options)
