"""From trained networks to NEF files, and back."""

from typing import TYPE_CHECKING

from kneron_mdl._support.lazy import lazy_names

if TYPE_CHECKING:
    from kneron_mdl.compiler.compiling import (
        Compilation,
        CompileOptions,
        ModelCheck,
        check_model,
        compile_model,
        compile_models,
    )
    from kneron_mdl.compiler.export import export_onnx
    from kneron_mdl.compiler.host_quantization import quantize_onnx
    from kneron_mdl.compiler.importing import check, import_model
    from kneron_mdl.compiler.importing.builder import Builder
    from kneron_mdl.compiler.quantization.graphs import quantize_graph
    from kneron_mdl.compiler.quantization.options import Quantization
    from kneron_mdl.compiler.support import Verdict
    from kneron_mdl.compiler.training.epochs import Epoch
    from kneron_mdl.compiler.training.learner import StepResult
    from kneron_mdl.compiler.training.options import TrainingOptions
    from kneron_mdl.compiler.training.trainer import Trainer

__all__ = [
    "Builder",
    "Compilation",
    "CompileOptions",
    "Epoch",
    "ModelCheck",
    "Quantization",
    "StepResult",
    "Trainer",
    "TrainingOptions",
    "Verdict",
    "check",
    "check_model",
    "compile_model",
    "compile_models",
    "export_onnx",
    "import_model",
    "quantize_graph",
    "quantize_onnx",
]

# Names load on first use, so that this package imports without its extras.
_HOMES = {
    "compiling": "Compilation CompileOptions ModelCheck check_model compile_model compile_models",
    "host_quantization": "quantize_onnx",
    "importing": "check import_model",
    "importing.builder": "Builder",
    "quantization.graphs": "quantize_graph",
    "quantization.options": "Quantization",
    "support": "Verdict",
    "export": "export_onnx",
    "training.epochs": "Epoch",
    "training.learner": "StepResult",
    "training.options": "TrainingOptions",
    "training.trainer": "Trainer",
}
__getattr__, __dir__ = lazy_names(__name__, _HOMES)
