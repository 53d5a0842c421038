"""A camera and windows for scripts that use OpenCV on a computer that has neither."""

import atexit
import importlib.util
import os
import re
import sys
import threading
import time
from collections.abc import Callable, Sequence
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import BuiltinFunctionType, ModuleType
from typing import Any

import numpy as np

from kneron_mdl import dram_formats
from kneron_mdl._support.extras import require
from kneron_mdl._support.notices import warn
from kneron_mdl.core.errors import FormatError, InputError
from kneron_mdl.dram_formats.frames import as_rgb

_USUAL_RATE = 30.0
# When windows have a thread of their own, the last frame repeats: first until the results in a
# device's queue have been shown, then until the script has stopped its reading thread.
_REPEATS_BEFORE_KEY, _REPEATS = 8, 64
_IGNORED_CALLS = (
    "destroyAllWindows destroyWindow moveWindow resizeWindow setMouseCallback setWindowProperty "
    "setWindowTitle startWindowThread"
)


class Desk:
    """Stands in for the camera, the screen, and the person who ends the script with a key."""

    def __init__(self, camera: Path | None, windows: bool | None, quit_key: int) -> None:
        if camera is not None and not camera.is_file():
            raise InputError(f"{camera}: no such file")
        self.camera = camera and camera.absolute()
        self.shown: dict[str, np.ndarray] = {}  # the latest picture of each window
        self.window_thread: threading.Thread | None = None
        self.has_played = False
        self._windows, self._quit_key = windows, quit_key
        self._trackbars: dict[tuple[str, str], int] = {}

    def check_camera(self, cv2: Any) -> None:
        """Fail now, since a script would catch the error or meet it in a thread."""
        Camera(cv2, cv2.VideoCapture, self).release()

    def furnish(self, cv2: Any) -> None:
        """Replace the module's camera and window functions where there is need."""
        if self.camera is not None:
            cv2.VideoCapture = self._capture_class(cv2, cv2.VideoCapture)
        if not (_can_show(cv2) if self._windows is None else self._windows):
            self._replace_windows(cv2)

    def _capture_class(self, cv2: Any, real_capture: Any) -> type:
        desk = self

        class VideoCapture:
            def __new__(cls, *args: Any, **kwargs: Any) -> Any:
                source = args[0] if args else kwargs.get("index")
                if isinstance(source, int) or re.fullmatch(r"/dev/video\d+", str(source)):
                    return Camera(cv2, real_capture, desk)
                return real_capture(*args, **kwargs)

        return VideoCapture

    def _replace_windows(self, cv2: Any) -> None:
        calls: dict[str, Callable[..., Any]] = {
            **dict.fromkeys(_IGNORED_CALLS.split(), lambda *args, **kwargs: None),
            "namedWindow": self._open_window,
            "imshow": self._show,
            "waitKey": self._wait_key,
            "waitKeyEx": self._wait_key,
            "pollKey": lambda: self._wait_key(1),
            "getWindowProperty": lambda *args, **kwargs: 1.0,
            "createTrackbar": lambda bar, window, value, *_: self._move(bar, window, value),
            "setTrackbarPos": self._move,
            "getTrackbarPos": lambda bar, window: self._trackbars.get((bar, window), -1),
        }
        for name, call in calls.items():
            if isinstance(getattr(cv2, name, None), BuiltinFunctionType):  # a user's mock stays
                setattr(cv2, name, call)

    def _open_window(self, *args: Any, **kwargs: Any) -> None:
        self.window_thread = threading.current_thread()

    def _show(self, winname: str, mat: Any) -> None:
        self._open_window()
        self.shown[winname] = np.array(mat)

    def _wait_key(self, delay: int = 0) -> int:
        self._open_window()
        if delay <= 0 or self.has_played:
            return self._quit_key
        time.sleep(delay / 1000)
        return -1

    def _move(self, bar: str, window: str, value: int) -> None:
        self._trackbars[bar, window] = value


class Camera:
    """Plays a video or a picture once, no faster than its frame rate, skipping nothing."""

    def __init__(self, cv2: Any, real_capture: Any, desk: Desk) -> None:
        self._cv2, self._desk = cv2, desk
        self._video = real_capture(str(desk.camera))
        self._frame: np.ndarray | None = None
        self._next = self._video.read()[1]
        if self._next is None:
            raise FormatError(f"{desk.camera} is damaged, or not a video that OpenCV can read")
        rate = self._video.get(cv2.CAP_PROP_FPS)
        self._properties = {
            cv2.CAP_PROP_FRAME_WIDTH: float(self._next.shape[1]),
            cv2.CAP_PROP_FRAME_HEIGHT: float(self._next.shape[0]),
            cv2.CAP_PROP_FPS: rate if 1 <= rate <= 1000 else _USUAL_RATE,
        }
        self._due, self._repeats, self._is_open = 0.0, 0, True
        desk.has_played = False

    def isOpened(self) -> bool:
        return self._is_open

    def get(self, propId: int) -> float:
        return self._properties.get(propId, 0.0)

    def set(self, propId: int, value: float) -> bool:
        """Frames take the size that is asked for. Their rate stays the video's."""
        if propId == self._cv2.CAP_PROP_FPS or not 0 <= value < 1 << 32:
            return False
        is_size = propId in (self._cv2.CAP_PROP_FRAME_WIDTH, self._cv2.CAP_PROP_FRAME_HEIGHT)
        if is_size and not 1 <= value <= 4096:  # scripts ask for too much to get the largest
            return False
        self._properties[propId] = float(value)
        return True

    def grab(self) -> bool:
        windows = self._desk.window_thread
        is_watched = windows is not None and windows is not threading.current_thread()
        if not self._is_open:
            self._frame = None
        elif self._next is not None:
            self._frame, self._next = self._next, self._video.read()[1]
        elif is_watched and self._repeats < _REPEATS:
            self._repeats += 1
        else:
            self._frame = None
        if self._next is None and (not is_watched or self._repeats >= _REPEATS_BEFORE_KEY):
            self._desk.has_played = True
        time.sleep(max(self._due - time.monotonic(), 0))
        self._due = time.monotonic() + 1 / self.get(self._cv2.CAP_PROP_FPS)
        return self._frame is not None

    def retrieve(self, *_: Any) -> tuple[bool, np.ndarray | None]:
        if self._frame is None:
            return False, None
        sides = (self._cv2.CAP_PROP_FRAME_WIDTH, self._cv2.CAP_PROP_FRAME_HEIGHT)
        return True, self._cv2.resize(self._frame, tuple(int(self.get(side)) for side in sides))

    def read(self, *_: Any) -> tuple[bool, np.ndarray | None]:
        self.grab()
        return self.retrieve()

    def release(self) -> None:
        self._is_open = False
        self._video.release()

    def getBackendName(self) -> str:
        return "FILE"


def stand_in(camera: Path | None, windows: bool | None, quit_key: int, folder: Path | None) -> None:
    """Give a script's `cv2` a `Desk`. At exit, each window's last picture goes to `folder`."""
    desk = Desk(camera, windows, quit_key)
    if camera:
        desk.check_camera(require("cv2", "video"))
    when_imported("cv2", desk.furnish)
    if folder:
        folder.mkdir(parents=True, exist_ok=True)
        # At exit, since the script's threads may outlive its last line.
        atexit.register(save_windows, desk.shown, folder.absolute())


def save_windows(shown: dict[str, np.ndarray], folder: Path) -> None:
    """Write each window's latest picture, numbered in the order in which they opened."""
    if not shown:
        warn(f"the script showed no window, so nothing is written to {folder}")
    for number, (title, picture) in enumerate(list(shown.items())):
        if picture.dtype.kind == "f":
            picture = np.clip(picture * 255, 0, 255)
        elif picture.dtype.itemsize > 1:
            picture = np.clip(picture >> 8, 0, 255)
        rgb = as_rgb(picture.astype(np.uint8))[..., ::-1]
        name = re.sub(r"[^A-Za-z0-9]+", "-", str(title))[:60].strip("-") or "window"
        dram_formats.write_picture(folder / f"{number}-{name}.png", rgb)


def _can_show(cv2: Any) -> bool:
    if re.search(r"GUI:\s+NONE", str(getattr(cv2, "getBuildInformation", str)())):
        return False
    return sys.platform in ("win32", "darwin") or any(
        os.environ.get(name) for name in ("DISPLAY", "WAYLAND_DISPLAY")
    )


def when_imported(name: str, action: Callable[[ModuleType], None]) -> None:
    """Call `action` with a module before its importer sees it, without importing it now."""
    if name in sys.modules:
        action(sys.modules[name])
    else:
        sys.meta_path.insert(0, _ImportWatch(name, action))


class _ImportWatch(MetaPathFinder):
    def __init__(self, name: str, action: Callable[[ModuleType], None]) -> None:
        self._name, self._action = name, action
        self._is_busy = False

    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if fullname != self._name or self._is_busy:
            return None
        self._is_busy = True
        try:
            spec = importlib.util.find_spec(fullname)
        finally:
            self._is_busy = False
        if spec is None or spec.loader is None:
            return None
        execute = spec.loader.exec_module

        def execute_and_act(module: ModuleType) -> None:
            self._is_busy = True  # for good: cv2 imports its own name again, for its binary part
            execute(module)
            self._action(sys.modules[fullname])

        spec.loader.exec_module = execute_and_act  # type: ignore[method-assign]
        return spec
