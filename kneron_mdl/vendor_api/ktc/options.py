"""The vendor's options that our compiler lacks, and what a script's author is told of each."""

from collections.abc import Mapping
from typing import Any

from kneron_mdl._support.notices import warn
from kneron_mdl.compiler.quantization.options import Quantization
from kneron_mdl.core.errors import InputError

_EIGHT_BITS = (
    "int8",
    "everything is quantised to 8 bits; if the result is not accurate enough, give more "
    "calibration data, or use the vendor's toolchain",
)
_OWN_RANGES = "ranges come from the calibration data; `percentage` and 'mmse' narrow them"
_OWN_REWRITES = False, "the compiler rewrites the model as the chip needs; leave it out"
_NO_DUMPS = False, "`kneron-mdl inspect --layers` and `kneron-mdl check` look inside a model"
_OWN_BANDWIDTH = None, "the estimate is for the chip's own DRAM; leave it out"

# For each option, the value that asks for nothing, and what happens in place of any other.
_NOT_HONOURED: dict[str, tuple[object, str]] = {
    "datapath_bitwidth_mode": _EIGHT_BITS,
    "weight_bitwidth_mode": _EIGHT_BITS,
    "model_in_bitwidth_mode": _EIGHT_BITS,
    "model_out_bitwidth_mode": _EIGHT_BITS,
    "cpu_node_bitwidth_mode": _EIGHT_BITS,
    "const_in_bitwidth_mode": _EIGHT_BITS,
    "bitwidth_mode": _EIGHT_BITS,
    "quan_config": (None, _EIGHT_BITS[1]),
    "flops_ratio": (0.2, _EIGHT_BITS[1]),
    "quantize_mode": ("default", _OWN_RANGES),
    "outlier_factor": (1.0, _OWN_RANGES),
    "percentile": (0.001, _OWN_RANGES),
    "radix_json_path": (None, _OWN_RANGES),
    "weight_bandwidth": _OWN_BANDWIDTH,
    "dma_bandwidth": _OWN_BANDWIDTH,
    "compiler_config_path": (None, "our compiler reads no such file; leave it out"),
    "input_fmt": (None, "the compiler chooses the layout, which `kneron-mdl inspect` shows"),
    "weight_compress": (False, "the weights are stored uncompressed; leave it out"),
    "flatbuffer": (True, "the file needs the firmware that its chip has today; update the device"),
    "dedicated_output_buffer": (True, "the outputs get a buffer of their own; leave it out"),
    "debug": _NO_DUMPS,
    "dump": _NO_DUMPS,
    "export_dynasty_dump": _NO_DUMPS,
    "skipped_optimizers": ([], "OnnxSlim has other passes; leave the whole step out if it harms"),
    "clear_descriptions": (False, "call onnx.helper.strip_doc_string on the result"),
    "clear_shapes": (False, "write `del model.graph.value_info[:]` before the call"),
    "opt_matmul": _OWN_REWRITES,
    "opt_720": _OWN_REWRITES,
    "bn_on_skip": _OWN_REWRITES,
    "bn_before_add": _OWN_REWRITES,
    "replace_avgpool_with_conv": _OWN_REWRITES,
    "replace_dilated_conv": _OWN_REWRITES,
    "defuse_gaps": _OWN_REWRITES,
}
# Any value of these is met: biases are always corrected, tilings searched and shared weights read,
# outputs have their names without an ioinfo file, and no 16-bit range or attention block is there
# to be set.
_ALWAYS_MET = {
    *("optimize", "compiler_tiling", "hardware_cut_opt", "fm_cut", "duplicate_shared_weights"),
    *("percentage_16b", "skip_fuse_qkv", "skip_verify", "km_cut", "ioinfo_file", "threads"),
}


def check_options(function: str, options: Mapping[str, Any]) -> None:
    """Warn of each option that would have changed the vendor's result. Refuse unknown ones."""
    for name, value in options.items():
        if name in _ALWAYS_MET:
            continue
        if name not in _NOT_HONOURED:
            raise InputError(f"{function} has no option {name!r} that we know of; leave it out")
        neutral, instead = _NOT_HONOURED[name]
        if value is not None and value != neutral:
            warn(f"{function}: {name}={value!r} is not honoured: {instead}")


def quantization(method: str, share: float | None) -> Quantization:
    """Our options for a `datapath_range_method`, and the share of values that ranges must hold."""
    if method not in ("percentage", "mmse"):
        raise InputError(f"datapath_range_method is 'percentage' or 'mmse', not {method!r}")
    if method == "mmse":
        return Quantization("mse")
    if share is None or share == 1:
        return Quantization()
    if not 0.9 <= share < 1:
        raise InputError(f"percentage is {share!r}; expected 0.9 to 1.0")
    return Quantization("percentile", 100 * share)
