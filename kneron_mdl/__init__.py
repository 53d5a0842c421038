"""Inspect, simulate, compile and flash models for Kneron's edge NPUs."""

__version__ = "0.1.0"

# Names load on first use, so that this file imports under MicroPython and `--help` stays quick.
_HOMES = (
    (
        "core.errors",
        "Error FormatError UnsupportedError InputError StateError DeviceError DeadlineError "
        "CancelledError",
    ),
    ("_support.notices", "KneronWarning"),
    ("parser", "load combine Nef Model Tensor"),
    ("graph", "Graph"),
    ("npu_sim", "lift"),
    ("runtime", "Session"),
    ("compiler.training.finetuning", "finetune"),
    ("analysis.validation", "validate"),
)


def __getattr__(name: str) -> object:
    for home, names in _HOMES:
        if name in names.split():
            value = getattr(__import__("kneron_mdl." + home, None, None, (name,)), name)
            globals()[name] = value
            return value
    raise AttributeError("module 'kneron_mdl' has no attribute '" + name + "'")


def __dir__() -> "list[str]":
    return ["__version__"] + [name for _, names in _HOMES for name in names.split()]
