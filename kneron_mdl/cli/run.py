"""`kneron-mdl run`: a model on pictures, arrays or video."""

import json
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import click
import numpy as np
from click.core import ParameterSource

from kneron_mdl import dram_formats, postprocess
from kneron_mdl._support.files import refuse_overwrite
from kneron_mdl._support.notices import printable, warn
from kneron_mdl.cli._common import PATH, json_option, model_option
from kneron_mdl.cli._compiler_options import input_shape_option
from kneron_mdl.cli._image_options import image_options, size_option
from kneron_mdl.cli._run_inputs import (
    Input,
    check_preprocessing,
    describe_input,
    infer,
    load_input,
    normalization_hint,
)
from kneron_mdl.cli._run_options import device_options, label_options, post_options
from kneron_mdl.cli._signals import sigterm_as_ctrl_c
from kneron_mdl.core.errors import InputError
from kneron_mdl.data.inputs import Size
from kneron_mdl.dram_formats import Preprocessing
from kneron_mdl.postprocess.classes import is_vector
from kneron_mdl.reports.run_results import View, real_values, without_nan
from kneron_mdl.runtime.session import Session
from kneron_mdl.runtime.tensor_info import TensorInfo

if TYPE_CHECKING:
    from kneron_mdl.postprocess import Detections, Detector

_VIDEO = r"camera(:\d+)?|.*\.(mp4|m4v|mov|avi|mkv|webm|mpe?g|wmv|mjpe?g|h264|ts|flv|3gp)"


class _Job(NamedTuple):
    session: Session
    preprocessing: Preprocessing
    detector: "Detector | None"
    view: View
    as_json: bool
    sources: tuple[Path, ...]  # never to be overwritten
    hints: set[str]  # shown already

    def detect(self, first: Input, outputs: Sequence[np.ndarray]) -> "Detections | None":
        if self.detector is None:
            return None
        real = list(map(real_values, self.session.outputs, outputs))
        return self.detector(real, first.geometry(self.session.inputs[0], self.preprocessing))

    def result(self, outputs: Sequence[np.ndarray], found: "Detections | None") -> dict[str, Any]:
        if found is not None:
            return {"boxes": self.view.describe_boxes(found)}
        return {"outputs": list(map(self.view.describe, self.session.outputs, outputs))}

    def save(self, folder: Path, outputs: Sequence[np.ndarray]) -> None:
        paths = [folder / f"output_{index}.npy" for index in range(len(outputs))]
        for path in paths:
            refuse_overwrite(path, self.sources)
        for path, info, array in zip(paths, self.session.outputs, outputs, strict=True):
            dram_formats.write_array(path, array if self.view.raw else real_values(info, array))

    def announce(self, path: Path, given: Input, info: TensorInfo) -> dict[str, str]:
        """Say what is done with an input, and what may be wrong with that."""
        handling = describe_input(given, info, self.preprocessing)
        self.say(f"Input {printable(path)}: {handling}")
        check_preprocessing(given, info, self.preprocessing)
        context = click.get_current_context()
        is_default = context.get_parameter_source("normalize") is ParameterSource.DEFAULT
        hint = normalization_hint(given, info)
        if hint and is_default and hint not in self.hints:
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
@click.option("--out", type=PATH, help="Write output_0.npy, ... into this folder.")
@device_options
@click.option("--threads", type=click.IntRange(1), help="Of the simulator.")
@click.option("--calibration", type=PATH, help="A source model: compile it with this data.")
@input_shape_option
@image_options
@size_option
@label_options
@click.option("--softmax", is_flag=True, help="Show probabilities; the same as --post softmax.")
@click.option("--softmax32", is_flag=True, help="The same in float32, as the vendor's C examples.")
@click.option("--top", type=click.IntRange(1), help="How many classes to show.  [default: 5]")
@post_options(threshold=0.5, iou=0.45)
@click.option("--draw", type=PATH, help="Write the picture or video with its boxes to this file.")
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
    """
    is_video = size is None and any(re.fullmatch(_VIDEO, str(path), re.I | re.S) for path in inputs)
    if draw and not detector:
        raise click.UsageError("--draw needs a detector; give --post")
    labels = postprocess.read_labels(labels_file, encoding) if labels_file else []
    labels = detector.class_names(labels) if detector else labels
    view = View(raw, softmax or softmax32 or post == "softmax", softmax32, top, labels)
    sources = (file, *inputs, *filter(None, [labels_file]))
    if draw:
        refuse_overwrite(draw, sources)

    if session_options["calibration"]:
        session_options["preprocessing"] = preprocessing
    with Session(file, model_id, **session_options) as session:
        job = _Job(session, preprocessing, detector, view, as_json, sources, set())
        _check(job, len(inputs), is_video, draw)
        job.say(_heading(session))
        if is_video:
            _run_video(job, inputs[0], out, draw, frames, every_frame)
            return
        count = len(session.inputs)
        for start in range(0, len(inputs), count):
            paths = inputs[start : start + count]
            several = len(inputs) > count
            folder = out / f"{start // count:04}_{paths[0].stem[:100]}" if out and several else out
            _run_files(job, paths, size, folder, draw)


def _check(job: _Job, given: int, is_video: bool, draw: Path | None) -> None:
    session, view = job.session, job.view
    if not session.inputs or given % len(session.inputs):
        shapes = ", ".join(str(info.shape) for info in session.inputs)
        raise InputError(f"the model has {len(session.inputs)} inputs ({shapes}), but got {given}")
    if (is_video and given > 1) or (draw and given > len(session.inputs)):
        raise click.UsageError("a video, and a picture for --draw, must be the only INPUT")
    if view.raw and session.model is None:
        raise InputError("--raw needs a compiled model; a source model stores no integers")
    sizes = [max(info.shape) for info in session.outputs if is_vector(info.shape)]
    if job.detector and session.model:
        count = job.detector.class_count([info.shape for info in session.outputs])
        sizes = [count + job.detector.first_class]
    if view.labels and session.model and len(view.labels) not in sizes:
        classes = " or ".join(map(str, sizes)) or "no"
        warn(f"there are {len(view.labels)} class names, but the model has {classes} classes")
    elif view.softmax and session.model and not sizes:
        warn("no output is a vector of scores, so there is no softmax to show")


def _heading(session: Session) -> str:
    where = f"{session.device}, {session.engine} engine" if session.engine else session.device
    model = session.model
    name = f"Model {model.id} for {model.target}" if model else "Source model"
    return f"{name}, on {printable(where)}"


def _run_files(
    job: _Job, paths: Sequence[Path], size: Size | None, out: Path | None, draw: Path | None
) -> None:
    session = job.session
    loaded = [
        load_input(path, info, job.preprocessing, size)
        for path, info in zip(paths, session.inputs, strict=True)
    ]
    if draw and loaded[0].picture is None:
        raise InputError("--draw needs a picture, not an array")
    outputs = infer(session, loaded, job.preprocessing)
    descriptions = list(map(job.announce, paths, loaded, session.inputs))
    if out:
        job.save(out, outputs)

    samples = list(_samples(session, loaded[0], outputs))
    for number, sample in enumerate(samples):
        found = job.detect(loaded[0], sample)
        result = job.result(sample, found)
        if job.as_json:
            click.echo(
                json.dumps(without_nan({"inputs": descriptions, "sample": number, **result}))
            )
        else:
            heading = [f"Sample {number}"] if len(samples) > 1 else []
            click.echo("\n".join([*heading, *job.view.lines(result)]))
        if draw and found is not None and loaded[0].picture is not None:
            drawn = postprocess.draw_boxes(loaded[0].picture, found, job.view.labels)
            dram_formats.write_picture(draw, drawn)


def _samples(
    session: Session, first: Input, outputs: list[np.ndarray]
) -> Iterator[list[np.ndarray]]:
    """A batch, one sample at a time."""
    count = len(first.array) if first.array is not None and first.array.ndim else 1
    is_batch = count > 1 and session.inputs[0].shape[0] in (1, -1)
    if is_batch and all(array.shape[:1] == (count,) for array in outputs):
        yield from ([array[index : index + 1] for array in outputs] for index in range(count))
    else:
        yield outputs


def _run_video(
    job: _Job,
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
        return frame, infer(job.session, [Input(picture=frame)], job.preprocessing)

    # Ctrl-C is how a camera run ends.
    with closing(Video(source)) as video, suppress(KeyboardInterrupt), ExitStack() as stack:
        write = stack.enter_context(video_writer(draw, video.frame_rate)) if draw else None
        results = stack.enter_context(closing(video.map(work, not every_frame, limit)))
        for number, (frame, outputs) in results:
            given = Input(picture=frame)
            if video.frames_run == 1:
                job.announce(source, given, job.session.inputs[0])
            found = job.detect(given, outputs)
            result = job.result(outputs, found)
            if job.as_json:
                click.echo(json.dumps(without_nan({"frame": number, **result})))
            else:
                click.echo(f"Frame {number}: {job.view.one_line(result)}")
            if out:
                job.save(out / f"frame_{number:06}", outputs)
            if write and found is not None:
                write(number, postprocess.draw_boxes(frame, found, job.view.labels))
    dropped = video.frames_seen - video.frames_run
    click.echo(f"Ran {video.frames_run} of {video.frames_seen} frames, dropped {dropped}", err=True)
