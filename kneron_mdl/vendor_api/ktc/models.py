"""`ModelConfig`, and the functions that put models into a NEF."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from kneron_mdl import parser
from kneron_mdl._support.arguments import whole_number
from kneron_mdl._support.files import PathLike, write_atomically
from kneron_mdl._support.notices import warn
from kneron_mdl.analysis.estimation import compile_for_timing
from kneron_mdl.compiler import CompileOptions, compile_model
from kneron_mdl.compiler._onnx import onnx
from kneron_mdl.compiler.targets import TARGETS
from kneron_mdl.core.errors import InputError, StateError, UnsupportedError
from kneron_mdl.vendor_api.ktc import display, paths
from kneron_mdl.vendor_api.ktc.arrays import as_input
from kneron_mdl.vendor_api.ktc.bie import Quantized, bie_bytes, read_bie
from kneron_mdl.vendor_api.ktc.fx_report import evaluation_text, vendors_chip_name, write_report
from kneron_mdl.vendor_api.ktc.nef_files import read_nef, write_nef
from kneron_mdl.vendor_api.ktc.onnx_models import declared_inputs, load_onnx, require_model
from kneron_mdl.vendor_api.ktc.options import check_options, quantization
from kneron_mdl.vendor_api.ktc.paths import DATA1, FLOW_FOLDER, input_path, output_folder

_bie_owners: dict[Path, int] = {}  # the id of the model that this process first wrote there


class ModelConfig:
    """One model for one chip, from ONNX or from the file that `analysis` wrote.

    `version` is up to eight hexadecimal digits, and `platform` a chip's number, such as "720".
    """

    def __init__(
        self,
        id: int,
        version: str,
        platform: str,
        onnx_model: onnx.ModelProto | None = None,
        onnx_path: PathLike | None = None,
        bie_path: PathLike | None = None,
        input_fmt: str | None = None,
        **options: Any,
    ) -> None:
        self.input_fmt = input_fmt  # scripts also set it later
        check_options("ModelConfig", options)
        self.id, self.version, self.platform = whole_number(id, "id"), version, str(platform)
        if not isinstance(version, str) or not re.fullmatch("[0-9a-fA-F]{1,8}", version):
            raise InputError(f"version is hexadecimal text, such as '0a2f', not {version!r}")
        self._chip = _compilable_chip(self.platform)
        if sum(bool(each) for each in (onnx_model, onnx_path, bie_path)) != 1:
            raise InputError("ModelConfig takes one of onnx_model, onnx_path and bie_path")
        self.onnx_path, self.bie_path = onnx_path, bie_path
        self._sources = [input_path(onnx_path)] if onnx_path else []  # never to be overwritten
        self.onnx_model = load_onnx(self._sources[0]) if onnx_path else onnx_model
        self._quantized = read_bie(input_path(bie_path)) if bie_path else None
        if self._quantized is None:
            require_model(self.onnx_model)
        elif (chip := parser.load(self._quantized.nef).target) != self._chip:
            raise InputError(f"{bie_path} is for the {chip}, but platform is {self.platform!r}")

    def evaluate(self, output_dir: PathLike | None = FLOW_FOLDER, **options: Any) -> str:
        """The estimated time on the chip, as text. A full report goes into `output_dir`."""
        folder = output_folder(options.pop("output_folder", output_dir))  # its name before 0.22
        check_options("evaluate", options)
        if self._quantized is not None:
            nef = self._quantized.nef
        else:
            _require_fixed_sizes(require_model(self.onnx_model))
            with display.progress() as progress:
                nef = compile_for_timing(self.onnx_model, self._chip, None, None, progress)
        labelled = parser.load(parser.build_nef([self._labelled(nef)]))
        write_report(folder, labelled)
        return evaluation_text(labelled.model())

    def analysis(
        self,
        input_mapping: Mapping[str, Sequence[Any]],
        output_dir: PathLike | None = FLOW_FOLDER,
        threads: int = 4,
        quantize_mode: str = "default",
        *,
        datapath_range_method: str = "percentage",
        percentage: float | None = None,
        outlier: float | None = None,
        output_bie: PathLike | None = None,
        mode: int = 1,
        **options: Any,
    ) -> str:
        """Quantise the model on a list of arrays for each input, and return the path of a .bie.

        Without `percentage`, or its old name `outlier`, our own choice of ranges applies.
        """
        check_options("analysis", {"quantize_mode": quantize_mode, **options})
        if self.onnx_model is None:
            raise StateError("this model came from a .bie, so it is quantised already")
        folder = output_folder(output_dir)
        if folder.suffix == ".bie":  # this argument was once `output_bie`
            output_bie, folder = folder, folder.parent
        if mode not in range(4):
            raise InputError(f"mode is 0 to evaluate only, or 1 to 3 to quantise, not {mode!r}")
        if mode == 0:
            self.evaluate(folder)
            return ""
        ranges = quantization(datapath_range_method, outlier if percentage is None else percentage)
        shapes, samples = _calibration(self.onnx_model, input_mapping)
        with display.progress() as progress:
            compiled = compile_model(
                self.onnx_model,
                samples,
                CompileOptions(input_shapes=shapes, quantization=ranges),
                model_id=self.id,
                target=self._chip,
                progress=progress,
            )
        model = compiled.models[self.id]
        if model.cut:
            kinds = ", ".join(dict.fromkeys(verdict.op_type for verdict in model.cut))
            warn(
                f"the last {len(model.cut)} node(s) ({kinds}) are not in the NEF. kneron_inference "
                "adds them; a program for the device must do so in its post-processing"
            )
        self._quantized = Quantized(compiled.nef, model.description)
        path = paths.output_path(output_bie) if output_bie else self._bie_in(folder)
        write_atomically(path, bie_bytes(self._quantized, self.id), self._sources)
        write_report(path.parent, parser.load(compiled.nef), path)
        self.bie_path = str(path)
        return str(path)

    def _bie_in(self, folder: Path) -> Path:
        """The vendor's name for the file, unless another of the script's models has taken it."""
        suffix = f".{vendors_chip_name(self._chip)}.scaled.bie"
        path = folder / f"input{suffix}"
        is_free = _bie_owners.setdefault(path, self.id) == self.id
        return path if is_free else folder / f"input_{self.id}{suffix}"

    def _labelled(self, nef: bytes) -> parser.Model:
        return replace(parser.load(nef).model(), id=self.id, version=int(self.version, 16))


def compile(
    model_list: Sequence[ModelConfig],
    output_dir: PathLike | None = FLOW_FOLDER,
    dedicated_output_buffer: bool = True,
    weight_compress: bool = False,
    **options: Any,
) -> str:
    """Put models that have been through `analysis` into one NEF, and return its path."""
    named = {"dedicated_output_buffer": dedicated_output_buffer, "weight_compress": weight_compress}
    check_options("compile", named | options)
    configs = list(model_list) if isinstance(model_list, list | tuple) else []
    if not configs or not all(isinstance(config, ModelConfig) for config in configs):
        raise InputError("compile takes a list of at least one ModelConfig")
    models, descriptions = [], {}
    for config in configs:
        if config._quantized is None:
            raise StateError(f"model {config.id} is not quantised; call its analysis() first")
        model = config._labelled(config._quantized.nef)
        if any(tensor.layout != config.input_fmt for tensor in model.inputs):
            check_options("ModelConfig", {"input_fmt": config.input_fmt})
        models.append(model)
        descriptions[config.id] = config._quantized.description
    nef = parser.combine([parser.build_nef([model]) for model in models])  # warns if too large
    return str(write_nef(output_folder(output_dir), nef, descriptions))


def encrypt_compile(
    model_list: Sequence[ModelConfig],
    output_dir: PathLike | None = FLOW_FOLDER,
    dedicated_output_buffer: bool = True,
    mode: int | None = None,
    key: str = "",
    key_file: str = "",
    encryption_efuse_key: str = "",
    **options: Any,
) -> str:
    """Without a `mode`, the same as `compile`. Encryption is refused."""
    if mode is not None:
        raise UnsupportedError(
            "only the vendor's tools can encrypt a NEF; call compile() for a plain one, or run "
            "this script in the vendor's toolchain"
        )
    return compile(model_list, output_dir, dedicated_output_buffer, **options)


def combine_nef(
    nef_path_list: Sequence[PathLike], output_path: PathLike = f"{DATA1}/combined"
) -> str:
    """Merge NEFs into `models_<platform>.nef` in the folder `output_path`, which is returned."""
    if not isinstance(nef_path_list, list | tuple) or not nef_path_list:
        raise InputError("combine_nef takes a list of at least one path")
    sources = list(map(input_path, nef_path_list))
    files = list(map(read_nef, sources))
    descriptions = {key: each for _, described in files for key, each in described.items()}
    combined = parser.combine([nef for nef, _ in files])
    return str(write_nef(paths.output_path(output_path), combined, descriptions, sources).parent)


def _compilable_chip(platform: str) -> str:
    for name in TARGETS:
        if platform.upper() in (name, name.removeprefix("KL")):
            return name
    choices = " or ".join(repr(name.removeprefix("KL")) for name in TARGETS)
    raise UnsupportedError(
        f"we cannot compile for the platform {platform!r}; choose {choices}, or run this script in "
        "the vendor's toolchain"
    )


def _require_fixed_sizes(model: onnx.ModelProto) -> None:
    for name, value in declared_inputs(model).items():
        if -1 in value.shape[1:]:
            raise InputError(
                f"the input {name!r} has open sizes; call analysis() first, or fix them as in "
                f"kneronnxopt.optimize(model, overwrite_input_shapes=['{name}:1,3,224,224'])"
            )


def _calibration(
    model: onnx.ModelProto, mapping: Mapping[str, Sequence[Any]]
) -> tuple[dict[str, tuple[int, ...]] | None, Iterator[dict[str, np.ndarray]]]:
    """The shapes for inputs with open sizes, and the samples."""
    inputs = declared_inputs(model)
    if not isinstance(mapping, Mapping) or mapping.keys() != inputs.keys():
        given = list(mapping) if isinstance(mapping, Mapping) else type(mapping).__name__
        raise InputError(f"analysis needs a list of arrays for each of {list(inputs)}, got {given}")
    mapping = {name: list(arrays) for name, arrays in mapping.items()}
    counts = {len(arrays) for arrays in mapping.values()}
    if 0 in counts:
        raise InputError("analysis got an empty list of arrays; did the script find its pictures?")
    if len(counts) > 1:
        raise InputError(f"every input needs the same number of arrays, not {sorted(counts)}")

    def sample(number: int) -> dict[str, np.ndarray]:
        return {
            name: as_input(mapping[name][number], value, name).array
            for name, value in inputs.items()
        }

    shapes = {name: x.shape for name, x in sample(0).items() if -1 in inputs[name].shape[1:]}
    return shapes or None, map(sample, range(counts.pop()))
