"""The commands, over real pseudo-terminals and sockets."""

import json
import signal
import socket
import subprocess

import numpy as np
import pytest
from PIL import Image

import kneron_mdl as km
from firmware_bridge.stub import stub_image
from firmware_bridge.virtual import BoardServer
from kneron_mdl.dram_formats import Frame as RawFrame
from tests.conftest import ROOT
from tests.firmware_bridge import bench


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for chip in ("KL520", "KL720"):
        (tmp_path / f"{chip}.nef").write_bytes(bench.runnable(chip))
        (tmp_path / f"{chip}.bin").write_bytes(bench.stub(chip))
    Image.fromarray(bench.picture()).save(tmp_path / "in.png")
    return tmp_path


def flash_arguments(chip, port):
    return "flash", f"{chip}.nef", "--port", port, "--stub", f"{chip}.bin", "--yes"


def output_of(*arguments):
    return subprocess.check_output(bench.command(*arguments), text=True)


def test_mobilenet_is_flashed_and_gives_the_published_result_in_separate_processes(
    kneron, corpus, files
):
    nef = corpus / "kl520_mobilenet" / "models_520.nef"
    results = json.loads((corpus / "board_results.json").read_text())
    published = next(each for each in results if each["name"] == "mobilenet_cat")
    cat, size = corpus / published["input"], ("--size", "640x480")
    with bench.emulator("KL520", "flash.img") as board:
        run = "--run", cat, "--", *size, "--softmax", "--json", "--top", 3, "--out", "uart"
        shown = output_of("flash", nef, "--port", board.port, "--yes", *run)
    assert board.returncode == 0
    top = json.loads(shown[shown.index("{") :])["outputs"][0]["top"]
    assert [row["class"] for row in top] == published["expected"]["classes"]
    np.testing.assert_array_max_ulp(
        [row["probability"] for row in top], published["expected"]["probabilities"], 2
    )
    image, loaded = (files / "flash.img").read_bytes(), km.load(nef)
    assert (len(image), image[:0x300000].strip(b"\xff")) == (32 << 20, b"")
    assert image[0x301000:].startswith(loaded.all_models)

    with bench.emulator("KL520", "flash.img") as board:
        for device in ("sim", f"serial:{board.port},model=flash", f"{board.usb},model=flash"):
            kneron("run", nef, cat, *size, "--softmax", "--device", device, "--out", device[:3])
            bench.assert_same(*([np.load(f"{out}/output_0.npy")] for out in ("uart", device[:3])))


@pytest.mark.parametrize(
    ("chip", "make"), [("KL520", bench.upsampling), ("KL720", lambda: bench.runnable("KL720"))]
)
def test_a_knot_and_a_kl720_run_without_firmware_in_separate_processes(files, chip, make):
    (files / "model.nef").write_bytes(make())
    with bench.emulator(chip, "flash.img", "--flash-bytes", 8 << 20) as board:
        output_of("run", "model.nef", "in.png", "--device", f"uart:{board.port}", "--out", "out")
    with km.Session("model.nef") as simulator:
        expected = simulator.run_pictures("in.png")
    bench.assert_same([np.load(f"out/output_{n}.npy") for n in range(len(expected))], expected)


def test_eval_compare_and_certify_share_one_reset(kneron, files):
    kneron("demo", "--save", ".")
    for folder in (files / "pictures").iterdir():
        for picture in sorted(folder.iterdir())[1:]:
            picture.unlink()
    with BoardServer(bench.board()) as server:
        device = "--device", f"uart:{server.port_name}"
        score = "eval", "fashion.nef", "pictures", "--labels", "labels.txt"
        assert kneron(*score, *device).stdout == kneron(*score).stdout
        starts = server.board.starts
        assert "values equal" in kneron("compare", "KL520.nef", "in.png", *device).stdout
        assert "equals" in kneron("certify", "KL520.nef", "--tries", 0, *device).stdout
        assert (server.board.starts, list(server.board.complaints)) == (starts, [])


@pytest.mark.parametrize(("map_name", "serial_port"), [("kl520", None), ("kl720-nand", 0)])
def test_probe_flash_and_compare(kneron, files, map_name, serial_port):
    chip = bench.chip_of(map_name)
    with BoardServer(bench.board(map_name), serial_port) as server:
        report = json.loads(kneron("probe", "--port", server.port_name, "--json").stdout)
        assert (report["chip"], report["state"]) == (chip, "menu")
        assert "verified" in kneron(*flash_arguments(chip, server.port_name)).stdout
        server.reset("flash")
        assert "Boot mode: SPI" in kneron("probe", "--port", server.port_name).stdout
        devices = "--device", f"serial:{server.port_name},model=flash"
        devices += "--device", f"usb:virtual={server.usb_port}"
        assert kneron("compare", f"{chip}.nef", "in.png", *devices).stdout.count("equal") == 2


def test_flash_runs_the_model_afterwards_on_either_link(kneron, files, monkeypatch):
    kneron("run", "KL520.nef", "in.png", "--out", "sim")
    with BoardServer(bench.board()) as server:
        run = "--run", "in.png", "--", "--out"
        result = kneron(*flash_arguments("KL520", server.port_name), *run, "uart")
        assert "load model" in result.stderr
        server.reset("flash")
        monkeypatch.setenv("KNERON_MDL_VIRTUAL_USB", str(server.usb_port))
        assert "usb:0x12345678" in kneron("devices").stdout
        kneron("flash", "KL520.nef", "--device", "usb", *run, "usb", input="y\n")
    kneron("compare", "sim", "uart")
    kneron("compare", "sim", "usb")


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_an_interruption_is_clean_and_the_next_attempt_succeeds(kneron, files, stop):
    (files / "KL720.nef").write_bytes(bench.bulky("KL720", 80_000))
    # It hangs half way, so the signal comes in time however slow this process is.
    board = bench.board("kl720-nand", bench.bulky("KL720", 100), silence=80_000)
    with BoardServer(board) as server:
        arguments = flash_arguments("KL720", server.port_name)
        flasher = subprocess.Popen(
            bench.command(*arguments),
            stderr=subprocess.PIPE,
            text=True,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )
        next(line for line in flasher.stderr if line.startswith("write"))
        flasher.send_signal(stop)
        said = flasher.communicate()[1]
        assert (flasher.returncode, "holds no model" in said, "Traceback" in said) == (
            1,
            True,
            False,
        )
        assert bench.held(board) == "none"
        board.injector.__init__(bench.Faults())
        kneron(*arguments)


@pytest.mark.parametrize("serial_port", [None, 0])
def test_an_unplugged_cable_is_a_short_failure(kneron, files, serial_port):
    with BoardServer(bench.board(unplug=7000), serial_port) as server:
        result = kneron(*flash_arguments("KL520", server.port_name), status=1)
    assert "was the cable unplugged?" in result.stderr


def test_the_emulator_takes_faults_and_resets_from_its_console(kneron, files):
    options = "--map", "nor", "--socket", "--console", "--fault", "bad-block=0x4CB000"
    with bench.emulator("KL720", "flash.img", *options) as board:
        assert board.port.startswith("socket://127.0.0.1:")
        result = kneron(*flash_arguments("KL720", board.port), "--map", "nor", status=1)
        assert "verify failed" in result.stderr
        board.stdin.write(b"reset flash\n")
        board.stdin.flush()
        # Nothing tells when the other process has read the line.
        assert any("SPI-NOR" in kneron("probe", "--port", board.port).stdout for _ in range(50))


def test_a_stranger_on_the_usb_port_is_dropped(kneron, files):
    with BoardServer(bench.board(strap="flash")) as server:
        with socket.create_connection(("127.0.0.1", server.usb_port), 10) as stranger:
            stranger.sendall(b"GET / HTTP/1.1\r\nHost: board\r\n\r\n")
            assert stranger.recv(100) == b""
        kneron("run", "KL520.nef", "in.png", "--device", f"usb:virtual={server.usb_port}")


def test_firmware_is_started_from_ram(kneron, files):
    (files / "scpu.bin").write_bytes(bench.program_image(0x10104000))
    with BoardServer(bench.board(ram_loader=True)) as server:
        options = "--port", server.port_name, "--stub", "KL520.bin", "--ram"
        assert "swapped" in kneron("flash", *options, "in.png", "scpu.bin", status=1).stderr
        kneron("flash", *options, "scpu.bin", "KL520.bin")
        kneron("run", "KL520.nef", "in.png", "--device", f"usb:virtual={server.usb_port}")


@pytest.mark.parametrize(
    ("line", "status", "message"),
    [
        ("flash KL720.nef --dry-run", 0, "0x0540000"),
        ("flash KL720.nef --dry-run --port absent --map nor", 0, "0x04cb000"),
        ("flash KL720.nef --port absent --stub KL720.bin", 1, "Aborted"),
        ("flash KL720.nef --port absent --stub KL720.bin -y", 1, "no such port"),
        ("flash KL720.nef --port absent --stub KL720.bin --backup KL720.nef", 1, "also an input"),
        ("flash KL720.nef --port absent --stub KL720.bin -y --run no.png", 1, "no.png"),
        ("flash KL720.nef --port absent --stub KL720.bin -y --run in.png -- --bad", 2, "--bad"),
        ("flash KL720.nef --port absent", 2, "needs --stub"),
        ("flash KL720.nef --device usb --map nor", 2, "does not go with --device"),
        ("flash KL720.nef --device sim -y", 1, "not a USB device"),
        ("flash KL720.nef", 2, "--port or --device"),
        ("probe --port absent --wait inf", 2, "not a number of seconds"),
        ("probe --port bad://x", 1, "cannot open"),
        ("run KL520.nef in.png --device serial", 1, "name the port"),
        ("emulate --target KL630 --flash-file f", 1, "only KL520 and KL720"),
        ("emulate --chip KL520 --flash-file .", 1, "not a regular file"),
        ("emulate --chip KL520 --flash-file f --fault lose=2", 1, "from 0 to 1"),
        ("emulate --chip KL520 --flash-file f --fault fire", 1, "is not a fault"),
        ("emulate --chip KL520 --flash-file f --rule slope_exp_6=17", 1, "has no rule"),
        ("certify KL520.nef --device sim", 1, "needs a board"),
    ],
)
def test_command_lines(kneron, files, line, status, message):
    before = set(files.iterdir())
    assert message in kneron(*line.split(), status=status, input="n\n").output
    assert set(files.iterdir()) == before


def test_compare_names_the_first_tensor_that_differs(kneron, files):
    for side in "ab":
        (files / side).mkdir()
        for number in range(12):
            array = np.array([[np.nan, 1, 2], [3, 4, 5]], np.float32)
            array[1, 1:] += (0.5, 2) if side == "b" and number in (2, 10) else 0
            np.save(files / side / f"output_{number}.npy", array)
    result = kneron("compare", "a", "b", status=1)
    assert "differ in 2 of 12 tensor(s), first in output_2" in result.stderr
    assert (
        "2 of 6 values differ, by 2 at most and 0.417 on average; first at (1, 1)" in result.stdout
    )
    kneron("compare", "a", "b", "--tolerance", 2)
    np.save("raw.npy", np.zeros((2, 3), np.int8))
    assert "--raw" in kneron("compare", "raw.npy", "a/output_0.npy", status=1).stdout
    report = json.loads(kneron("compare", "a", "a/output_0.npy", "--json", status=1).stdout)
    assert [row["problem"] for row in report["tensors"][:2]] == [None, "only in the first"]


@pytest.mark.parametrize("map_name", ["kl520", "kl720-nand"])
def test_monitor_starts_a_camera_and_stops_it_again(kneron, map_name):
    with BoardServer(bench.board(map_name, strap="flash", firmware="uart-out")) as server:
        watch = "monitor", "--port", server.port_name
        result = kneron(*watch, "--chip", map_name[:5], "--start", "nir", "--frames", 2, "--json")
        frames = list(map(json.loads, result.stdout.splitlines()))
        assert [(frame["camera"], len(frame["boxes"])) for frame in frames] == [("NIR", 1)] * 2
        assert "no frame came" in kneron(*watch, "--wait", 0.4, status=1).stderr


def under_micropython(program, server, call, heap):
    host = ROOT / "tests" / "firmware_bridge" / "micropython_host.py"
    return subprocess.run(
        [
            program("micropython"),
            "-X",
            f"heapsize={heap}",
            host,
            server.port_name.split(":")[2],
            call,
        ],
        env={"MICROPYPATH": f"{ROOT}:{ROOT}/examples/micropython"},
        capture_output=True,
        text=True,
    )


def test_the_micropython_example_drives_a_module(program, files):
    frame = RawFrame.from_rgb(bench.picture(60, 80))
    (files / "frame.rgb565").write_bytes(frame.data)
    with km.Session("KL520.nef") as simulator:
        scores = simulator.run_pictures(frame)[0].ravel()
    board = bench.board(strap="flash", holding=bench.runnable("KL520"))
    with BoardServer(board, serial_port=0) as server:
        call = "__import__('uart_module').main('frame.rgb565', 80, 60, 7)"
        output = under_micropython(program, server, call, "160k")
    assert output.stdout == f"class {scores.argmax()}: {scores.max():.4f}\n", output.stderr


@pytest.mark.parametrize(
    ("chip", "make"), [("KL520", bench.upsampling), ("KL720", lambda: bench.runnable("KL720"))]
)
def test_the_micropython_example_drives_a_board_without_firmware(
    kneron, program, files, chip, make
):
    (files / "model.nef").write_bytes(make())
    (files / "stub.bin").write_bytes(stub_image(chip))
    kneron("convert", "in.png", "--like", "model.nef", "--tensor", "input:0", "-o", "input.bin")
    with km.Session("model.nef") as simulator:
        scores = simulator.run_pictures("in.png")[0].ravel()
    with BoardServer(bench.stock_board(chip), serial_port=0) as server:
        call = "__import__('uart_board').main('model.nef', 'input.bin', 'stub.bin')"
        output = under_micropython(program, server, call, "256k")
    best = np.argsort(-scores, kind="stable")[:3]
    assert output.stdout == "".join(f"class {n}: {scores[n]:.4f}\n" for n in best), output.stderr
    assert not server.board.complaints
