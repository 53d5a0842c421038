"""Arrays to and from DRAM layouts, fixed point, pictures and the device's pre-processing."""

from kneron_mdl.data.arrays import read_array, write_array
from kneron_mdl.data.pictures import PICTURE_SUFFIXES, read_picture, write_picture
from kneron_mdl.dram_formats.fixed_point import (
    as_stored,
    dequantize,
    factor,
    quantize,
    stored_dtype,
)
from kneron_mdl.dram_formats.frames import IMAGE_FORMATS, Frame, frame_size, image_format_name
from kneron_mdl.dram_formats.packing import decode, encode, pack, packed_size, repack, unpack
from kneron_mdl.dram_formats.preprocessing import (
    NORMALIZATIONS,
    RESIZE_MODES,
    Preprocessing,
    geometry,
    input_range,
    preprocess,
    preprocess_to_dram,
)
from kneron_mdl.dram_formats.resizing import Geometry

__all__ = [
    "IMAGE_FORMATS",
    "NORMALIZATIONS",
    "PICTURE_SUFFIXES",
    "RESIZE_MODES",
    "Frame",
    "Geometry",
    "Preprocessing",
    "as_stored",
    "decode",
    "dequantize",
    "encode",
    "factor",
    "frame_size",
    "geometry",
    "image_format_name",
    "input_range",
    "pack",
    "packed_size",
    "preprocess",
    "preprocess_to_dram",
    "quantize",
    "read_array",
    "read_picture",
    "repack",
    "stored_dtype",
    "unpack",
    "write_array",
    "write_picture",
]
