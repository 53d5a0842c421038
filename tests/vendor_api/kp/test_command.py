"""Whole scripts, each in a process of its own, since the command takes that process over."""

import importlib.util
import re
import subprocess
import sys
from types import SimpleNamespace

import cv2
import numpy as np
import pytest

from kneron_mdl.dram_formats import read_picture
from kneron_mdl.vendor_api.kp.hints import read_hints
from kneron_mdl.vendor_api.kp.opencv import Camera, Desk
from tests.vendor_api.kp.models import nef


@pytest.fixture
def plus(tmp_path):
    def run(source, *arguments, options=(), status=0):
        (tmp_path / "script.py").write_text(source)
        command = [sys.executable, "-m", "kneron_mdl", "plus", *options, "script.py", *arguments]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=120)
        assert done.returncode == status, done.stderr
        return done

    (tmp_path / "model.nef").write_bytes(nef("KL520"))
    return run


@pytest.fixture
def clip(tmp_path):
    writer = cv2.VideoWriter(
        str(tmp_path / "clip.avi"), cv2.VideoWriter_fourcc(*"MJPG"), 200, (48, 32)
    )
    for level in range(5):
        writer.write(np.full((32, 48, 3), 50 * level, np.uint8))
    writer.release()
    return tmp_path / "clip.avi"


def test_no_kp_is_installed():
    assert importlib.util.find_spec("kp") is None


def test_a_script_runs_as_under_python(plus, tmp_path):
    (tmp_path / "beside.py").write_text("from kp.KPBaseClass.ValueBase import ValueRepresentBase")
    (tmp_path / "kp.py").write_text("raise SystemExit('the vendor package was imported')")
    source = """
import sys, threading, beside
import kp.v1.inference, kp.core
from kp import *
from kp.KPConstant import Const
from kp.KPValue import DeviceGroup
left_open = open("log.txt", "w")
left_open.write("kept")
def later():
    print(__name__, sys.argv, Const.MAX_CROP_BOX.value, "cv2" in sys.modules)
threading.Timer(0.2, later).start()
sys.exit(7)
"""
    done = plus(source, "-h", "--camera", "--", "a b", status=7)
    assert done.stdout == "__main__ ['script.py', '-h', '--camera', '--', 'a b'] 4 False\n"
    assert (tmp_path / "log.txt").read_text() == "kept"


def test_child_processes_get_the_same_devices(plus):
    source = """
import multiprocessing, kp
def show():
    group = kp.core.connect_devices([81])
    print(kp.core.load_model_from_flash(group).models[0].id)
if __name__ == "__main__":
    child = multiprocessing.get_context("spawn").Process(target=show)
    child.start()
    child.join()
"""
    done = plus(source, options=["--device", "KL520@81", "--flash", "model.nef"])
    assert (done.stdout, done.stderr) == ("5\n", "")


def test_a_receive_that_nobody_can_serve_is_one_line_and_no_hang(plus):
    source = "import kp\nkp.inference.generic_image_inference_receive(kp.core.connect_devices([0]))"
    (line,) = plus(source, status=1).stderr.splitlines()
    assert re.match(r"Error: .*script.py, line 2: .*KP_ERROR_USB_TIMEOUT_N7", line)


def test_a_scripts_own_fault_gets_its_traceback(plus):
    text = plus("open('absent')", status=1).stderr
    assert re.match(r'Traceback .*\n  File ".*script.py", line 1, in <module>', text)


def test_the_version_is_the_one_that_the_script_or_the_user_wants(plus, kneron):
    source = "import kp\nprint(kp.core.get_version(), kp.core.get_version() == '1.3.0')"
    assert plus(source).stdout == "1.3.0 True\n"
    assert plus(source, options=["--plus-version", "2.1.1"]).stdout == "2.1.1 False\n"
    kneron("plus", "--plus-version", "2", "script.py", status=2)


def test_a_missing_script(kneron):
    assert "absent.py" in kneron("plus", "absent.py", status=1).output


def test_a_camera_script_with_threads_ends_after_the_last_frame(plus, clip, tmp_path):
    source = """
import threading, cv2, kp
group = kp.core.connect_devices([0])
kp.core.load_model_from_file(group, "model.nef")
running, levels = True, []
def work():
    global frame
    camera = cv2.VideoCapture(0, cv2.CAP_DSHOW)
    camera.set(cv2.CAP_PROP_FRAME_WIDTH, 24)
    while running:
        frame = camera.read()[1]
        node = kp.GenericInputNodeImage(cv2.cvtColor(frame, cv2.COLOR_BGR2BGR565))
        request = kp.GenericImageInferenceDescriptor(0, 5, [node])
        kp.inference.generic_image_inference_send(group, request)
        result = kp.inference.generic_image_inference_receive(group)
        levels.append(round(frame.mean() / 50))
    print(levels[:6], result.header.hw_pre_proc_info_list[0].img_width)
cv2.namedWindow("../a b")
threading.Thread(target=work).start()
while cv2.waitKey(1) != 27:
    pass
running = False
cv2.imshow("../a b", frame)
cv2.destroyAllWindows()
"""
    done = plus(source, options=["--camera", clip.name, "--save-windows", "shown"])
    assert (done.stdout, done.stderr) == ("[0, 1, 2, 3, 4, 4] 24\n", "")
    assert read_picture(tmp_path / "shown" / "0-a-b.png").shape == (32, 24, 3)


def test_windows_need_no_screen_and_files_are_not_cameras(plus, clip):
    source = """
from cv2 import VideoCapture, imshow, waitKey
imshow("result", VideoCapture("clip.avi").read()[1])
print(waitKey(1), waitKey() == ord('q'))
"""
    assert plus(source).stdout == "-1 True\n"


def test_a_camera_in_one_thread_gives_each_frame_once(clip):
    desk = Desk(clip, False, 27)
    camera = Camera(cv2, cv2.VideoCapture, desk)
    seen = [(camera.read()[0], desk.has_played) for _ in range(6)]
    assert seen == [(True, False)] * 4 + [(True, True), (False, True)]


def test_a_users_own_mock_of_opencv_stays():
    mock = SimpleNamespace(waitKey=lambda delay: 5, imshow=print)
    Desk(None, False, 27).furnish(mock)
    assert (mock.waitKey(0), mock.imshow is print) == (5, False)


def test_a_camera_that_is_no_video(plus):
    assert "not a video" in plus("", options=["--camera", "model.nef"], status=1).stderr


@pytest.mark.parametrize(
    ("text", "arguments", "chip"),
    [
        ("", [], "KL520"),
        ("KP_USB_SPEED_SUPER", ["a.nef"], "KL720"),
        ("KP_USB_SPEED_HIGH, KP_USB_SPEED_SUPER, KL520", ["--model=b.nef"], "KL720"),
        ("load('b.nef')  # once a KL520", [], "KL720"),
        ("import os\nfrom helper import connect  # as for a KL520", [], "KL720"),
        ("KL720, KL720", ["a.nef"], "KL520"),
        ("KL520", ["absent/models_720.nef"], "KL720"),
        ("KP_DEVICE_KL720, '1280x720', 'junk.nef'", [], "KL720"),
    ],
)
def test_the_likely_chip(tmp_path, monkeypatch, text, arguments, chip):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "helper.py").write_text("KP_USB_SPEED_SUPER")
    files = {"a.nef": nef("KL520"), "b.nef": nef("KL720"), "junk.nef": b"x", "s.py": text.encode()}
    for name, data in files.items():
        (tmp_path / name).write_bytes(data)
    assert read_hints(tmp_path / "s.py", arguments).likely_chip == chip


@pytest.mark.parametrize("form", ["# {}", "x = 1  # {}", '"""{}"""', 'def f():\n    """{}"""'])
def test_comments_change_nothing(tmp_path, form):
    words = "KP_USB_SPEED_SUPER KL720 product_id ord('q') core.get_version() == '1.3.0' too"
    (plain := tmp_path / "plain.py").write_text("import kp")
    (commented := tmp_path / "commented.py").write_text(f"{form.format(words)}\nimport kp")
    assert read_hints(commented, []) == read_hints(plain, [])
