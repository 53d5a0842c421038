"""`kneron-mdl demo`."""

import io
import time
from collections.abc import Iterator
from pathlib import Path

import click
import numpy as np
from PIL import Image

from kneron_mdl import dram_formats
from kneron_mdl._support.files import write_atomically
from kneron_mdl._support.notices import printable
from kneron_mdl.cli._common import OUTPUT
from kneron_mdl.core.errors import InputError
from kneron_mdl.data.class_names import read_labels
from kneron_mdl.postprocess.classes import softmax, top_classes
from kneron_mdl.runtime import Session

FOLDER = Path(__file__).resolve().parents[1] / "_demo"
MODEL, PICTURE, LABELS = "fashion.nef", "sample.png", "labels.txt"
SHEETS = ("calibration", "pictures")  # each a PNG with a row of pictures for each class

_SHADES = " .:-=+*#%@"
_BAR_LENGTH = 30
_SIDE = 28


@click.command("demo")
@click.option(
    "--save",
    "folder",
    type=OUTPUT,
    metavar="DIR",
    help="Copy the model here, with pictures to calibrate and score on.",
)
def command(folder: Path | None) -> None:
    """Run a small clothing classifier on the simulated KL520. It needs no files and no network."""
    picture = dram_formats.read_picture(FOLDER / PICTURE)
    labels = read_labels(FOLDER / LABELS)
    with Session(FOLDER / MODEL) as session:
        start = time.perf_counter()
        (scores,) = session.run_pictures(picture)
        milliseconds, engine = 1000 * (time.perf_counter() - start), session.engine
    click.echo(
        "A Fashion-MNIST classifier, compiled for the KL520 by kneron-mdl, sees this picture:"
    )
    click.echo(f"\n{_sketch(picture)}\n")
    for index, chance in top_classes(softmax(scores.ravel()), 3):
        click.echo(
            f"  {labels[index]:<12} {chance:6.1%}  {'#' * round(_BAR_LENGTH * chance)}".rstrip()
        )
    click.echo(f"\nThat took {milliseconds:.1f} ms in the simulator ({engine} engine).")
    click.echo("Picture and training data: Fashion-MNIST, by Zalando Research (MIT licence).")
    if folder is None:
        click.echo("To try other commands on this model: kneron-mdl demo --save demo")
    else:
        _save(folder)


def _sketch(picture: np.ndarray) -> str:
    """One character for two pixels, one above the other."""
    grey = picture.mean(axis=2).reshape(len(picture) // 2, 2, -1).mean(axis=1)
    rows = ("".join(_SHADES[int(level * len(_SHADES) / 256)] for level in row) for row in grey)
    return "\n".join(f"  {row}".rstrip() for row in rows).strip("\n")


def _cut_up(sheet: str) -> Iterator[tuple[str, bytes]]:
    with Image.open(FOLDER / f"{sheet}.png") as whole:
        for row, column in np.ndindex(whole.height // _SIDE, whole.width // _SIDE):
            left, top, file = column * _SIDE, row * _SIDE, io.BytesIO()
            whole.crop((left, top, left + _SIDE, top + _SIDE)).save(file, "BMP")
            yield f"{sheet}/{row}/{column}.bmp", file.getvalue()


def _save(folder: Path) -> None:
    contents = {folder / name: (FOLDER / name).read_bytes() for name in (MODEL, PICTURE, LABELS)}
    contents |= {folder / name: data for sheet in SHEETS for name, data in _cut_up(sheet)}
    for path, data in contents.items():
        if path.exists() and (not path.is_file() or path.read_bytes() != data):
            raise InputError(f"{path} exists already; choose another folder")
    for path, data in contents.items():
        write_atomically(path, data)
    model, picture, labels = (printable(folder / name) for name in (MODEL, PICTURE, LABELS))
    click.echo(f"\nTry:\n  kneron-mdl inspect {model} --layers")
    click.echo(f"  kneron-mdl run {model} {picture} --labels {labels} --softmax")
