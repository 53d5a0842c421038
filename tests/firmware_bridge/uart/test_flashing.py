import random
from dataclasses import replace

import pytest

import kneron_mdl as km
from firmware_bridge import flash, plan_flash, probe, start_from_ram
from firmware_bridge.virtual import DirectLink
from firmware_bridge.virtual.boot_rom import XmodemReceiver
from kneron_mdl import parser
from kneron_mdl._support.notices import KneronWarning
from kneron_mdl.core import programmer
from kneron_mdl.core.errors import DeviceError, FormatError, InputError, UnsupportedError
from tests.firmware_bridge import bench
from tests.firmware_bridge.bench import MAPS, bulky, chip_of, held, write


def pair(map_name, count=1):
    """An old and a new file, of more than one erase unit each."""
    size = (140_000 if "nand" in map_name else 9000) // count
    return {name: bulky(chip_of(map_name), size, name, count) for name in ("old", "new")}


class Spy(DirectLink):
    """Keeps the programmer requests, and lets `meddle` change or drop them."""

    def __init__(self, board, meddle=lambda data: data):
        super().__init__(board)
        self.requests, self.meddle = [], meddle

    def write(self, data):
        self.requests += filter(None, [programmer.parse_request(data)])
        super().write(self.meddle(data))

    def addresses(self, command):
        return [request[1] for request in self.requests if request[0] == command]


@pytest.mark.parametrize("map_name", [*MAPS, "kl520-product"])
def test_the_record_goes_first_and_comes_back_last(map_name):
    files = pair(map_name)
    board = bench.board(map_name, files["old"], erase_s=0.12)
    layout, link = board.flash.layout, Spy(board)
    board.flash.program(layout.info_address - layout.unit_bytes, b"firmware")
    report = write(board, files["new"], link=link)
    assert held(board, **files) == "new"
    assert report.written_units > 1
    assert not board.complaints
    assert board.flash.read(layout.info_address - layout.unit_bytes, 8) == b"firmware"

    changes = [r[:2] for r in link.requests if r[0] not in (programmer.READ, programmer.NO_OP)]
    assert changes[0] == (programmer.ERASE_UNIT, layout.info_address)
    assert changes[-1] == (programmer.WRITE, layout.info_address)
    assert all(address >= layout.models_address for _, address in changes[1:-1])
    assert {command for command, _ in changes} == {programmer.ERASE_UNIT, programmer.WRITE}
    assert max(len(r[3]) for r in link.requests) == (256 if "520" in map_name else 4096)


@pytest.mark.parametrize(
    ("map_name", "count"), [("kl520", 80), ("kl720-nand", 40), ("kl720-nor", 80)]
)
def test_200_cuts_leave_the_old_model_none_or_the_new_one(map_name, count):
    # Five models make the record longer than a page of NOR.
    files = pair(map_name, count=5)
    rng, outcomes = random.Random(map_name), set()
    board = bench.board(map_name, files["old"])
    write(board, files["new"], chunk_bytes=2048)
    total = board.injector.traffic_bytes
    # Most of a job is data, so a part of the cuts go to its two ends, where the record changes.
    spans = [(0, total)] * 2 + [(4000, 6000), (total - 1200, total)]
    for number in range(count):
        kind = rng.choice(["power_cut", "silence", "unplug"])
        board = bench.board(map_name, files["old"])
        bench.mend(board, **{kind: rng.randrange(*spans[number % len(spans)])})
        link = DirectLink(board)
        with pytest.raises(DeviceError) as failure:
            write(board, files["new"], 2048, link)
        assert link.now() < 45
        outcome = held(board, **files)
        said = {"old": ("Nothing", "old model"), "none": ("no model", "or none"), "new": ("new",)}
        assert any(words in str(failure.value) for words in said[outcome])
        outcomes.add(outcome)
        bench.mend(board)
        write(board, files["new"], chunk_bytes=2048)
        assert held(board, **files) == "new"
    assert outcomes == {"old", "none", "new"}


@pytest.mark.parametrize("map_name", ["kl520", "kl720-nand"])
@pytest.mark.parametrize(
    ("fault", "message", "left"),
    [
        ({"lose": 0.05}, "XMODEM|said nothing|no boot menu|not a KL520", "old"),
        ({"corrupt": 0.05}, "XMODEM|no boot menu|not a KL520", "old"),
        ({"stray": 0.05}, "XMODEM|no boot menu|not a KL520", "old"),
        ({"nak": 1.0}, "refused XMODEM block 1", "old"),
        ({"bad_block": "models_address"}, "verify failed", "none"),
        ({"bad_block": "info_address"}, "verify failed", "none"),
        ({"wrong_strap": True}, "wrong boot strap: the board boots from SPI", "old"),
        ({"deaf": True}, "does not hear our key", "old"),
        ({"silence": 0}, "said nothing", "old"),
    ],
)
def test_a_lasting_fault_fails_safely_and_says_why(map_name, fault, message, left):
    files = pair(map_name)
    layout = bench.board(map_name).flash.layout
    fault = {name: getattr(layout, str(value), value) for name, value in fault.items()}
    board = bench.board(map_name, files["old"], **fault)
    with pytest.raises(DeviceError, match=message):
        write(board, files["new"], 2048)
    assert held(board, **files) == left

    board.options = replace(board.options, faults=bench.Faults())
    bench.mend(board)
    write(board, files["new"], 2048)
    assert held(board, **files) == "new"


@pytest.mark.parametrize("map_name", MAPS)
@pytest.mark.parametrize("fault", ["lose", "corrupt", "stray", "nak"])
def test_occasional_faults_are_ridden_out_without_writing_a_page_twice(map_name, fault):
    files = pair(map_name)
    rate = 0.1 if fault == "nak" else 2e-5 if "nand" in map_name else 1e-4
    retries = 0
    for seed in range(3):
        board = bench.board(map_name, files["old"], erase_s=0.07, seed=seed, **{fault: rate})
        retries += write(board, files["new"]).retries
        assert held(board, **files) == "new"
        assert not board.complaints
    assert retries


@pytest.mark.parametrize("seed", range(12))
def test_a_very_noisy_line_never_leaves_a_mixture(seed):
    files = pair("kl720-nor")
    board = bench.board("kl720-nor", files["old"], lose=4e-4, corrupt=4e-4, stray=4e-4, seed=seed)
    try:
        write(board, files["new"])
    except DeviceError:
        assert held(board, **files) != "mixture"
    else:
        assert held(board, **files) == "new"


class Laggard(DirectLink):
    """An adapter that sometimes sits on the board's replies, and a stub that makes remarks."""

    def __init__(self, board, seed):
        super().__init__(board)
        self.rng, self.held, self.until = random.Random(seed), b"", 0

    def write(self, data):
        command = (programmer.parse_request(data) or [None])[0]
        if command and self.now() >= self.until and self.rng.random() < 0.15:
            is_long = command == programmer.WRITE and self.rng.random() < 0.5
            self.until = self.now() + (5.2 if is_long else self.rng.choice([0.06, 0.2, 0.7]))
            self.held += b"SPI status 0x53\r\n"
        super().write(data)

    def poll(self, seconds, expected=1):
        end = self.now() + seconds
        while self.now() < min(end, self.until):
            self.held += super().poll(min(end, self.until) - self.now() + 1e-9)
        if self.now() < self.until:
            return b""
        data, self.held = self.held, b""
        return data or super().poll(max(end - self.now(), 0))


@pytest.mark.parametrize("seed", range(6))
def test_late_replies_are_not_taken_for_those_of_later_requests(seed):
    files = pair("kl720-nor")
    board = bench.board("kl720-nor", files["old"], erase_s=0.06)
    assert write(board, files["new"], 512, Laggard(board, seed)).written_units == 3
    assert held(board, **files) == "new"
    assert not board.complaints


def test_frames_get_shorter_on_an_adapter_that_breaks_long_ones():
    board = bench.board("kl720-nor")
    write(board, bulky("KL720", 9000), link=Spy(board, lambda data: data[:1100]))
    assert held(board, new=bulky("KL720", 9000)) == "new"


def test_ctrl_c_says_what_the_board_holds():
    files = pair("kl720-nor")
    board = bench.board("kl720-nor", files["old"])

    def interrupt(stage, done, total):
        if stage == "write":
            raise KeyboardInterrupt

    with pytest.warns(KneronWarning, match="holds no model"), pytest.raises(KeyboardInterrupt):
        write(board, files["new"], progress=interrupt)
    assert held(board, **files) == "none"


def test_units_that_are_right_already_are_skipped():
    model = km.load(bulky("KL720", 40_000)).models[0]
    old = parser.build_nef([model])
    weights = bytearray(model.weights)
    weights[20_000] ^= 1
    new = parser.build_nef([replace(model, weights=memoryview(weights))])
    board = bench.board("kl720-nor", old)
    link = Spy(board)
    assert write(board, old, link=link).written_units == 0
    assert not link.addresses(programmer.ERASE_UNIT)
    for options, written in (({}, 1), ({"rewrite": True}, 10)):
        board.reset()
        assert write(board, new, **options).written_units == written
        assert held(board, new=new) == "new"


def test_comparing_stops_when_it_does_not_pay():
    old = bulky("KL720", 80_000)
    model = km.load(old).models[0]
    weights = bytearray(model.weights)
    weights[4000::4096] = bytes(len(weights[4000::4096]))
    board = bench.board("kl720-nor", old)
    link = Spy(board)
    write(board, parser.build_nef([replace(model, weights=memoryview(weights))]), link=link)
    assert sum(r[2] for r in link.requests if r[0] == programmer.READ) < 1.3 * 80_000


def test_the_paced_line_is_kept_busy():
    board = bench.board("kl720-nand", paced=True)
    plan = plan_flash(bulky("KL720", 200_000), bench.stub("KL720", 16868))
    assert 1 < flash(plan, DirectLink(board)).seconds / plan.line_seconds < 1.06


def test_a_backup_is_a_nef_of_the_old_model_and_is_never_replaced(tmp_path):
    files, path = pair("kl720-nor", count=2), tmp_path / "old.nef"
    board = bench.board("kl720-nor")
    with pytest.warns(KneronWarning, match="holds no model"):
        assert write(board, files["old"], backup=path).backup is None
    board.reset()
    assert write(board, files["new"], backup=path).backup == path
    saved, old = km.load(path), km.load(files["old"])
    assert (saved.target, saved.fw_info, saved.all_models) == ("KL720", old.fw_info, old.all_models)
    board.reset()
    with pytest.raises(InputError, match="holds something else"):
        write(board, files["old"], backup=path)
    board.flash.program(board.flash.layout.models_address + 256, bytes(8))
    board.reset()
    with pytest.raises(FormatError, match="cannot be backed up"):
        write(board, files["old"], backup=tmp_path / "other.nef")


@pytest.mark.parametrize("junk", [bytes(4096), b"\2\0\0\0" + bench.stand_in("code", 4092)])
def test_a_wrong_map_is_noticed_before_anything_is_erased(junk):
    board, new = bench.board(), bulky("KL520", 100)
    board.flash.program(0x300000, junk)
    with pytest.raises(DeviceError, match="map kl520 is probably wrong"):
        write(board, new)
    assert board.flash.read(0x300000, 4096) == junk
    board.reset()
    write(board, new, force=True)
    assert held(board, new=new) == "new"


@pytest.mark.parametrize(
    ("actual", "chosen"), [("kl520", "kl520-product"), ("kl520-product", "kl520")]
)
def test_the_record_of_the_other_known_map_is_noticed(actual, chosen):
    files = pair("kl520")
    board = bench.board(actual, files["old"])
    with pytest.raises(
        DeviceError, match=f"as in the map {actual}, so the map {chosen} is probably"
    ):
        flash(plan_flash(files["new"], flash_map=chosen), DirectLink(board))
    flash(plan_flash(files["new"], flash_map=actual), DirectLink(board))
    assert held(board, **files) == "new"


@pytest.mark.parametrize("map_name", MAPS[:2])
def test_repeating_a_job_with_its_backup_writes_nothing(map_name, tmp_path):
    files, path = pair(map_name), tmp_path / "old.nef"
    board = bench.board(map_name, files["old"])
    assert write(board, files["new"], backup=path).written_units
    board.reset()
    assert write(board, files["new"], backup=path).written_units == 0
    assert km.load(path).all_models == km.load(files["old"]).all_models


def test_our_stub_needs_few_requests_and_waits_out_a_slow_flash():
    files = {name: bulky("KL520", 200_000, name) for name in ("old", "new")}
    board = bench.board("kl520", files["old"], erase_s=0.9)
    link = Spy(board)
    report = flash(plan_flash(files["new"]), link)
    assert (held(board, **files), report.retries, list(board.complaints)) == ("new", 0, [])
    assert len(link.requests) < 1.6 * report.written_units


def test_our_stub_keeps_within_a_smaller_flash():
    small = bench.board().flash.layout.moved(size_bytes=4 << 20)
    board = bench.VirtualBoard("KL520", options=bench.BoardOptions(small))
    with pytest.raises(InputError, match="has room for 1044480"):
        flash(plan_flash(bulky("KL520", 1 << 20)), DirectLink(board))


def test_cuts_through_our_stub_leave_the_old_model_none_or_the_new_one():
    files, rng, outcomes = pair("kl520", count=5), random.Random(0), set()
    plan, board = plan_flash(files["new"]), bench.board("kl520", files["old"])
    flash(plan, DirectLink(board))
    total = board.injector.traffic_bytes
    for start in (0, 0, total - 1200) * 15:
        fault = {rng.choice(["power_cut", "silence", "unplug"]): rng.randrange(start, total)}
        board = bench.board("kl520", files["old"], **fault)
        with pytest.raises(DeviceError):
            flash(plan, DirectLink(board))
        outcomes.add(held(board, **files))
        bench.mend(board)
        flash(plan, DirectLink(board))
        assert held(board, **files) == "new"
    assert outcomes == {"old", "none", "new"}


def test_a_record_torn_inside_its_page_does_not_block_the_next_attempt():
    board, new = bench.board(), bulky("KL520", 100)
    board.flash.program(0x300000, bytes(km.load(new).fw_info[:30]))
    write(board, new)
    assert held(board, new=new) == "new"


def test_the_ram_loader_does_not_pass_for_the_programmer():
    board = bench.board(ram_loader=True)
    link = DirectLink(board)
    board.memory.write(0x300000, b"\xff" * 8192)  # even if its memory looks erased
    with pytest.raises(DeviceError, match=r"minions\.bin only loads RAM"):
        write(board, bulky("KL520", 100), link=link)


def test_the_other_chip_gets_no_stub():
    board = bench.board("kl720-nand")
    plan = plan_flash(bulky("KL520", 100), bench.stub("KL520"))
    with pytest.raises(DeviceError, match="board is a KL720, but the files are for the KL520"):
        flash(plan, DirectLink(board))


def test_a_board_strapped_straight_into_xmodem_is_served():
    board = bench.board()
    board.run(XmodemReceiver(board))
    assert probe(DirectLink(board)).state == "xmodem"
    write(board, bulky("KL520", 100))
    assert held(board, new=bulky("KL520", 100)) == "new"


@pytest.mark.parametrize(
    ("stub", "options", "message"),
    [
        (bench.stub("KL520"), {}, "stub is for the KL520"),
        (bytes(100), {}, "not a Cortex-M program"),
        (b"version https://git-lfs.github.com/spec/v1\n", {}, "Git LFS"),
        (b"", {}, "empty"),
        (None, {"flash_map": "kl520"}, "no flash map"),
        (None, {"flash_map": "nor", "flash_bytes": 0x4CC000}, "has room for 4096"),
        (None, {"chunk_bytes": 256}, "chunk must have"),
    ],
)
def test_a_plan_refuses_what_does_not_fit(stub, options, message):
    with pytest.raises(InputError, match=message):
        plan_flash(bulky("KL720", 9000), stub, **options)


def test_the_stubs_name_chooses_between_nand_and_nor(tmp_path):
    path = tmp_path / "utils_flash_programmer_1212_nor.bin"
    path.write_bytes(bench.stub("KL720"))
    assert plan_flash(bulky("KL720", 100), path).flash_map.name == "kl720-nor"
    with pytest.raises(InputError, match="stub is for NOR flash"):
        plan_flash(bulky("KL720", 100), path, "nand")


def test_files_that_no_board_can_take_are_refused():
    with pytest.raises(InputError, match="alone is not enough"):
        plan_flash(bytes(km.load(bulky("KL520", 100)).fw_info))
    with pytest.raises(InputError, match="takes 16 models"):
        plan_flash(bulky("KL720", 16, count=17))
    with pytest.raises(UnsupportedError, match="not the KL630"):
        plan_flash(replace(km.load(bulky("KL720", 100)), target="KL630"))


@pytest.mark.parametrize(("address", "flag"), [(0x10102000, 0), (0x10104000, 10)])
def test_kl520_firmware_starts_from_ram(address, flag):
    board, scpu = bench.board(ram_loader=True), bench.program_image(address, 9001)
    start_from_ram(DirectLink(board), bench.stub("KL520"), scpu, b"ncpu!")
    assert board.memory.read(address, 9001) == scpu
    assert board.memory.read(0x28000000, 5) == b"ncpu!"
    assert board.memory.read(0x10100100, 1)[0] == flag
    with bench.on_usb(board, bench.runnable("KL520")) as session:
        assert len(session.run_raw(*bench.noise(session))) == 2
