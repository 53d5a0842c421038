"""`kneron-mdl convert`: arrays, pictures and DRAM bytes into each other."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import click
import numpy as np

from kneron_mdl import dram_formats
from kneron_mdl._support.files import write_atomically
from kneron_mdl._support.notices import printable
from kneron_mdl.cli._common import PATH, chip_option, model_option, output_option
from kneron_mdl.cli._image_options import Integers, Reals, image_options, size_option
from kneron_mdl.core.chips import find_chip
from kneron_mdl.core.errors import InputError
from kneron_mdl.data.arrays import read_array, write_array
from kneron_mdl.data.inputs import Size, is_array_file, is_image_file, read_image, read_tensor
from kneron_mdl.data.pictures import has_picture_suffix, write_picture
from kneron_mdl.dram_formats import Frame, Preprocessing
from kneron_mdl.dram_formats.fixed_point import Ties
from kneron_mdl.dram_formats.layouts import find_layout
from kneron_mdl.parser.model import Model, Tensor


@click.command("convert")
@click.argument("source", type=PATH)
@output_option("output", "A .npy file, or else DRAM bytes.", required=True)
@click.option("--like", "model_file", type=PATH, help="Take the tensor from this model file.")
@model_option
@click.option("--tensor", "which", metavar="NAME", help="A name, input:N or output:N.")
@chip_option("chip", "KL520, KL720, ...")
@click.option("--layout", metavar="LAYOUT", help="4W4C8B, 16W1C8B, 1W16C8BHL, ...")
@click.option("--shape", type=Integers("N,C,H,W"), help="Default: that of the .npy file.")
@click.option("--strides", type=Integers("S,..."), help="KL730: a KNE tensor's strides.")
@click.option("--radix", type=Integers("R,..."), help="One, or one for each channel.")
@click.option("--scale", type=Reals("S,..."), help="One, or one for each channel.  [default: 1]")
@click.option("--axis", "quantized_axis", type=int, help="The channel axis.  [default: 1]")
@click.option("--to-layout", metavar="LAYOUT", help="Write this layout instead.")
@click.option("--to-target", "--to-chip", "to_chip", metavar="CHIP", help="Write for this chip.")
@click.option("--to-strides", type=Integers("S,..."), help="KL730: write with these strides.")
@click.option("--raw", is_flag=True, help="Write the stored integers to .npy, not real values.")
@click.option(
    "--ties",
    type=click.Choice(["even", "away"]),
    default="even",
    show_default=True,
    help="How a value half-way between two integers is rounded.",
)
@image_options
@size_option
def command(
    source: Path,
    output: Path,
    model_file: Path | None,
    model_id: int | None,
    which: str | None,
    chip: str | None,
    to_layout: str | None,
    to_chip: str | None,
    to_strides: tuple[int, ...] | None,
    raw: bool,
    ties: Ties,
    preprocessing: Preprocessing,
    size: Size | None,
    **fields: Any,
) -> None:
    """Convert between .npy arrays and DRAM bytes, or from one layout to another.

    SOURCE is a .npy file (floats are quantised, integers are used as they are), a picture (which
    is pre-processed as on the device) or DRAM bytes. Describe the tensor with --like, or with
    --chip, --layout and --shape. With neither, a picture becomes a headerless image file.
    """
    is_image, is_array = is_image_file(source, size), is_array_file(source)
    is_dram = not (is_image or is_array)
    fields = {name: value for name, value in fields.items() if value is not None}
    if is_image and not (model_file or chip or fields):
        _convert_image(read_image(source, preprocessing, size), preprocessing, output)
        return

    if "layout" in fields:
        fields["layout"] = fields["layout"].upper()
        find_layout(fields["layout"])
    if model_file:
        from kneron_mdl.parser import load

        model = load(model_file).model(model_id)
        tensor = _pick_tensor(model, which, is_dram)
        tensor, target = _overridden(tensor, fields), chip or model.target
    else:
        tensor, target = _from_flags(source, chip, fields), str(chip)
    target = find_chip(target).name
    dram_formats.packed_size(tensor, target)
    scaled = bool(model_file) or "radix" in fields or "scale" in fields

    needs_scale = is_array and tensor.layout != "RAW_FLOAT" and read_array(source).dtype.kind == "f"
    if needs_scale and not scaled:
        raise click.UsageError("floats need --radix (and perhaps --scale) to be quantised")
    try:
        stored = read_tensor(
            source, tensor, target, preprocessing=preprocessing, size=size, ties=ties
        )
    except InputError as error:
        if is_dram and model_file and not which:
            hint = "it was taken for the model's output, so name another with --tensor"
            raise InputError(f"{error}; {hint}") from error
        raise

    if output.suffix.lower() == ".npy":
        array = stored if raw or not scaled else dram_formats.dequantize(stored, tensor)
        write_array(output, array)
        click.echo(f"{printable(output)}: {array.dtype}, shape {array.shape}")
        return
    written, target = tensor, find_chip(to_chip or target).name
    if to_layout or to_chip or to_strides:
        written = replace(tensor, layout=(to_layout or tensor.layout).upper(), strides=to_strides)
    data = dram_formats.repack(stored, tensor, written, target, ties)
    write_atomically(output, data)
    click.echo(f"{printable(output)}: {len(data)} bytes, {target} {written.layout} {written.shape}")


def _convert_image(image: np.ndarray | Frame, preprocessing: Preprocessing, output: Path) -> None:
    rgb = image.to_rgb() if isinstance(image, Frame) else image
    if output.suffix.lower() == ".npy" or preprocessing.crop:
        raise click.UsageError("pre-processing needs a tensor: give --like, or --chip and --layout")
    if has_picture_suffix(output):
        write_picture(output, rgb)
        click.echo(f"{printable(output)}: {rgb.shape[1]}x{rgb.shape[0]}")
    else:
        frame = Frame.from_rgb(rgb, preprocessing.image_format)
        write_atomically(output, bytes(frame.data))
        click.echo(f"{printable(output)}: {frame.width}x{frame.height} {frame.image_format}")


def _pick_tensor(model: Model, which: str | None, is_dram: bool) -> Tensor:
    """Without a choice, DRAM bytes are taken for the only output and all else for the input."""
    choices = {f"input:{index}": tensor for index, tensor in enumerate(model.inputs)}
    choices |= {f"output:{index}": tensor for index, tensor in enumerate(model.outputs)}
    named = {tensor.name: tensor for tensor in choices.values()} | choices
    usual = model.outputs if is_dram else model.inputs
    if which is None and len(usual) == 1:
        return usual[0]
    if which is not None and which in named:
        return named[which]
    problem = "choose one with --tensor" if which is None else f"there is no tensor {which!r}"
    listing = ", ".join(f"{key} {tensor.shape}" for key, tensor in choices.items())
    raise InputError(f"{problem}; model {model.id} has {listing}")


def _overridden(tensor: Tensor, fields: dict[str, Any]) -> Tensor:
    if "layout" in fields or "shape" in fields:
        tensor = replace(tensor, strides=None, size=0)
    return replace(tensor, **fields)


def _from_flags(source: Path, chip: str | None, fields: dict[str, Any]) -> Tensor:
    defaults: dict[str, Any] = {"name": "", "radix": (0,), "scale": (1.0,)}
    if is_array_file(source):
        shape = read_array(source).shape
        defaults["shape"] = (1, *shape) if len(shape) == 3 and "strides" not in fields else shape
    fields = defaults | fields
    missing = [f"--{name}" for name in ("layout", "shape") if name not in fields]
    if not chip or missing:
        needed = " and ".join(missing if chip else ["--chip", *missing])
        raise click.UsageError(f"describe the tensor: give --like FILE, or {needed}")
    return Tensor(**fields)
