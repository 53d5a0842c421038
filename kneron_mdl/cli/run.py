"""`kneron-mdl run`: a model on pictures, arrays or video."""

import json
import os
import re
from collections.abc import Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import click
import numpy as np

from kneron_mdl import postprocess
from kneron_mdl._support.files import fitting_name
from kneron_mdl._support.notices import printable
from kneron_mdl.analysis import running
from kneron_mdl.analysis.running import RunInput
from kneron_mdl.cli._common import OUTPUT, PATH, json_option, model_option, output_option
from kneron_mdl.cli._compiler_options import input_shape_option, pixel_options
from kneron_mdl.cli._image_options import given_fields, image_options, is_given, size_option
from kneron_mdl.cli._run_options import device_options, label_options, post_options
from kneron_mdl.cli._signals import sigterm_as_ctrl_c
from kneron_mdl.core.errors import InputError
from kneron_mdl.data.class_names import read_labels
from kneron_mdl.data.input_checks import normalization_hint
from kneron_mdl.data.inputs import Size
from kneron_mdl.data.pictures import write_picture
from kneron_mdl.dram_formats import Preprocessing
from kneron_mdl.reports.run_results import ResultFormat, without_nan
from kneron_mdl.runtime.session import Session
from kneron_mdl.runtime.tensor_info import TensorInfo

if TYPE_CHECKING:
    from kneron_mdl.postprocess import Detections, Detector

_VIDEO = r"camera(:\d+)?|.*\.(mp4|m4v|mov|avi|mkv|webm|mpe?g|wmv|mjpe?g|h264|ts|flv|3gp)"


class _Runs(NamedTuple):
    """What the runs of one command share."""

    session: Session
    preprocessing: Preprocessing
    detector: "Detector | None"
    shown: ResultFormat
    as_json: bool
    hints: set[str]  # shown already

    def detect(self, first: RunInput, outputs: Sequence[np.ndarray]) -> "Detections | None":
        if self.detector is None:
            return None
        return running.detect(self.session, first, outputs, self.preprocessing, self.detector)

    def result(self, outputs: Sequence[np.ndarray], found: "Detections | None") -> dict[str, Any]:
        if found is not None:
            return {"boxes": self.shown.describe_boxes(found)}
        return {"outputs": list(map(self.shown.describe, self.session.outputs, outputs))}

    def save(self, folder: Path, outputs: Sequence[np.ndarray]) -> None:
        real = map(running.real_values, self.session.outputs, outputs)
        running.save_outputs(folder, outputs if self.shown.raw else list(real))

    def announce(self, path: Path, given: RunInput, info: TensorInfo) -> dict[str, str]:
        """Say what is done with an input, and what may be wrong with that."""
        handling = running.describe_input(given, info, self.preprocessing)
        self.say(f"Input {printable(path)}: {handling}")
        described = self.session.description and self.session.description.preprocessing
        if given.picture is not None and info.stored is not None and not described:
            hint = normalization_hint(info.stored)
            if hint and not is_given("normalize") and hint not in self.hints:
                self.hints.add(hint)
                click.echo(hint, err=True)
        return {"file": str(path), "handling": handling}

    def say(self, text: str) -> None:
        if not self.as_json:
            click.echo(text)


@click.command("run")
@click.argument("file", type=PATH)
@click.argument("inputs", metavar="INPUT...", type=PATH, nargs=-1, required=True)
@model_option
@click.option("--raw", is_flag=True, help="Show and save the integers that the chip stores.")
@click.option(
    "--source-outputs",
    is_flag=True,
    help="Also run the tail that compile cut off, to give the source model's outputs.",
)
@output_option("out", "Write output_0.npy, ... into this folder.")
@device_options
@click.option("--threads", type=click.IntRange(1), help="Of the simulator.")
@click.option("--calibration", type=PATH, help="A source model: compile it with this data.")
@input_shape_option
@pixel_options
@image_options
@size_option
@label_options
@click.option("--softmax", is_flag=True, help="Show probabilities; the same as --post softmax.")
@click.option("--softmax32", is_flag=True, help="The same in float32, as the vendor's C examples.")
@click.option("--top", type=click.IntRange(1), help="How many classes to show.  [default: 5]")
@post_options(threshold=0.5, iou=0.45)
@click.option("--draw", type=OUTPUT, help="Write the picture or video with its boxes to this file.")
@click.option("--frames", type=click.IntRange(1), help="Stop a video after this many frames.")
@click.option("--every-frame", is_flag=True, help="Drop no frame when falling behind a video.")
@json_option
@sigterm_as_ctrl_c()
def command(
    file: Path,
    inputs: tuple[Path, ...],
    model_id: int | None,
    raw: bool,
    out: Path | None,
    preprocessing: Preprocessing,
    size: Size | None,
    labels_file: Path | None,
    encoding: str | None,
    softmax: bool,
    softmax32: bool,
    top: int | None,
    post: str | None,
    detector: "Detector | None",
    draw: Path | None,
    frames: int | None,
    every_frame: bool,
    as_json: bool,
    **session_options: Any,
) -> None:
    """Run a model on pictures, arrays or video.

    An INPUT is a picture, a headerless image (with --size), a .npy array, a video file, or
    `camera` or `camera:N`. An array skips the pre-processing: floats are quantised, integers are
    used as they are. Give one INPUT for each input of the model; more make further runs.

    The image options default to those in FILE.json, the description that compile writes.
    """
    is_video = size is None and any(re.fullmatch(_VIDEO, str(path), re.I | re.S) for path in inputs)
    if raw and session_options["source_outputs"]:
        raise click.UsageError("--source-outputs gives real values; leave out --raw")
    if draw and not detector:
        raise click.UsageError("--draw needs a detector; give --post")
    labels = read_labels(labels_file, encoding) if labels_file else []
    softmax = softmax or softmax32 or post == "softmax"

    if session_options["calibration"]:
        session_options["preprocessing"] = preprocessing
    with Session(file, model_id, **session_options) as session:
        preprocessing = replace(session.options.preprocessing, **given_fields(preprocessing))
        names = running.class_names(session, labels, detector, softmax)
        shown = ResultFormat(raw, softmax, softmax32, top, names)
        runs = _Runs(session, preprocessing, detector, shown, as_json, set())
        _check(runs, len(inputs), is_video, draw)
        runs.say(_heading(session))
        if is_video:
            _run_video(runs, inputs[0], out, draw, frames, every_frame)
            return
        count = len(session.inputs)
        for start in range(0, len(inputs), count):
            paths = inputs[start : start + count]
            name = fitting_name(f"{start // count:04}_{paths[0].stem[:100]}")
            folder = out / name if out and len(inputs) > count else out
            _run_files(runs, paths, size, folder, draw)


def _check(runs: _Runs, given: int, is_video: bool, draw: Path | None) -> None:
    session, shown = runs.session, runs.shown
    if not session.inputs or given % len(session.inputs):
        shapes = ", ".join(str(info.shape) for info in session.inputs)
        raise InputError(f"the model has {len(session.inputs)} inputs ({shapes}), but got {given}")
    if (is_video and given > 1) or (draw and given > len(session.inputs)):
        raise click.UsageError("a video, and a picture for --draw, must be the only INPUT")
    if shown.raw and session.model is None:
        raise InputError("--raw needs a compiled model; a source model stores no integers")


def _heading(session: Session) -> str:
    where = f"{session.device}, {session.engine} engine" if session.engine else session.device
    model = session.model
    name = f"Model {model.id} for {model.target}" if model else "Source model"
    return f"{name}, on {printable(where)}"


def _run_files(
    runs: _Runs, paths: Sequence[Path], size: Size | None, out: Path | None, draw: Path | None
) -> None:
    session = runs.session
    loaded = [
        running.load_input(path, info, runs.preprocessing, size)
        for path, info in zip(paths, session.inputs, strict=True)
    ]
    if draw and loaded[0].picture is None:
        raise InputError("--draw needs a picture, not an array")
    outputs = running.infer(session, loaded, runs.preprocessing)
    descriptions = list(map(runs.announce, paths, loaded, session.inputs))
    if out:
        runs.save(out, outputs)

    samples = running.split_samples(session, loaded[0], outputs)
    for number, sample in enumerate(samples):
        found = runs.detect(loaded[0], sample)
        result = runs.result(sample, found)
        if runs.as_json:
            click.echo(
                json.dumps(without_nan({"inputs": descriptions, "sample": number, **result}))
            )
        else:
            heading = [f"Sample {number}"] if len(samples) > 1 else []
            click.echo("\n".join([*heading, *runs.shown.lines(result)]))
        if draw and found is not None and loaded[0].picture is not None:
            drawn = postprocess.draw_boxes(loaded[0].picture, found, runs.shown.labels)
            write_picture(draw, drawn)


def _run_video(
    runs: _Runs,
    source: Path,
    out: Path | None,
    draw: Path | None,
    limit: int | None,
    every_frame: bool,
) -> None:
    os.environ.setdefault("OPENCV_LOG_LEVEL", "SILENT")
    os.environ.setdefault("OPENCV_FFMPEG_LOGLEVEL", "-8")
    from kneron_mdl.data.video import Video, video_writer

    def work(frame: np.ndarray) -> tuple[np.ndarray, list[np.ndarray]]:
        return frame, running.infer(runs.session, [RunInput(picture=frame)], runs.preprocessing)

    # Ctrl-C is how a camera run ends.
    with closing(Video(source)) as video, suppress(KeyboardInterrupt), ExitStack() as stack:
        write = stack.enter_context(video_writer(draw, video.frame_rate)) if draw else None
        results = stack.enter_context(closing(video.map(work, not every_frame, limit)))
        for number, (frame, outputs) in results:
            given = RunInput(picture=frame)
            if video.frames_run == 1:
                runs.announce(source, given, runs.session.inputs[0])
            found = runs.detect(given, outputs)
            result = runs.result(outputs, found)
            if runs.as_json:
                click.echo(json.dumps(without_nan({"frame": number, **result})))
            else:
                click.echo(f"Frame {number}: {runs.shown.one_line(result)}")
            if out:
                runs.save(out / f"frame_{number:06}", outputs)
            if write and found is not None:
                write(number, postprocess.draw_boxes(frame, found, runs.shown.labels))
    dropped = video.frames_seen - video.frames_run
    click.echo(f"Ran {video.frames_run} of {video.frames_seen} frames, dropped {dropped}", err=True)
