import json
import time

import cv2
import numpy as np
import pytest

import kneron_mdl as km
from kneron_mdl.data.video import Video, video_writer
from tests.cli.models import COLOURS

SEQUENCE = [0, 1, 2, 3, 4, 5] * 4


@pytest.fixture
def clip(tmp_path):
    path = tmp_path / "clip.avi"
    with video_writer(path, 100) as write:
        for number, index in enumerate(SEQUENCE):
            write(number, np.full((48, 64, 3), list(COLOURS.values())[index], np.uint8))
    return path


@pytest.fixture
def camera(clip, monkeypatch):
    """Camera 1 shows the clip, a frame every few milliseconds, and is then unplugged."""
    open_capture = cv2.VideoCapture

    class Camera:
        def __init__(self, index):
            self._capture = open_capture(str(clip)) if index == 1 else open_capture()

        def __getattr__(self, name):
            time.sleep(0.003 * (name == "grab"))
            return getattr(self._capture, name)

    monkeypatch.setattr(cv2, "VideoCapture", Camera)


def slow_colour(frame):
    time.sleep(0.05)
    return int(np.abs(frame[0, 0] - np.array(list(COLOURS.values()))).sum(axis=1).argmin())


def test_every_frame_of_a_file(kneron, classifier, clip, tmp_path):
    result = kneron("run", classifier, clip, "--every-frame", "--json", "--out", tmp_path / "out")
    rows = [json.loads(line) for line in result.stdout.splitlines()]
    found = [(row["frame"], row["outputs"][0]["top"][0]["class"]) for row in rows]
    assert found == list(enumerate(SEQUENCE))
    assert "Ran 24 of 24 frames, dropped 0" in result.stderr
    assert np.load(tmp_path / "out/frame_000005/output_0.npy").argmax() == 5


@pytest.mark.parametrize("live", [False, True])
def test_slow_work_drops_frames_and_keeps_their_numbers(clip, request, live):
    if live:
        request.getfixturevalue("camera")
    video = Video("camera:1" if live else clip)
    results = list(video.map(slow_colour, limit=len(SEQUENCE)))
    video.close()
    assert 1 <= len(results) == video.frames_run < video.frames_seen == len(SEQUENCE)
    assert results == [(number, SEQUENCE[number]) for number, _ in sorted(results)]


def test_a_camera(kneron, classifier, camera):
    shown = kneron("run", classifier, "camera:1", "--frames", 3, "--every-frame").stdout
    assert shown.splitlines()[-1].startswith("Frame 2: class 2: ")
    assert "gives no frames" in kneron("run", classifier, "camera:1", status=1).stderr
    assert "gives no frames" in kneron("run", classifier, "camera", status=1).stderr


def test_boxes_are_drawn_into_a_video(kneron, detector, clip, tmp_path):
    drawn = tmp_path / "drawn.mp4"
    kneron(
        "run", detector, clip, "--post", "yolox", "--draw", drawn, "--every-frame", "--frames", 3
    )
    spreads = [spread for _, spread in Video(drawn).map(lambda f: f.std(axis=(0, 1)).max(), False)]
    assert [spread > 10 for spread in spreads] == [True, True, False]
    assert not list(tmp_path.glob(".*"))


def test_bad_videos(kneron, classifier, clip):
    data = clip.read_bytes()
    clip.write_bytes(data[: len(data) * 2 // 3])
    with pytest.warns(km.KneronWarning, match="of its 24 frames"):
        list(Video(clip).map(len, drop=False))
    clip.write_bytes(b"not a video")
    assert "not a video" in kneron("run", classifier, clip, status=1).stderr
    assert "no such file" in kneron("run", classifier, "absent.mp4", status=1).stderr
    assert "only INPUT" in kneron("run", classifier, clip, clip, status=2).stderr
