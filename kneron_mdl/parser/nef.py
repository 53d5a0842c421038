"""A model file and what it holds."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from kneron_mdl.core.errors import InputError
from kneron_mdl.parser.model import Model, Segment

EMPTY = memoryview(b"")


@dataclass(frozen=True)
class Header:
    """What a NEF says about itself. Other files leave most of it at the defaults."""

    platform: str = ""
    crc: int = 0
    kn_number: int = 0  # serial number of the device that an encrypted file is bound to
    encryption_mode: int = 0  # 0 none, 1 customer key, 2 bound to one device
    compiler_version: str = ""
    toolchain_version: str = ""
    schema_version: tuple[int, ...] = (0, 0, 0)
    uuid: int = 0
    solution_id: str = ""
    solution_tag: str = ""


@dataclass(frozen=True)
class Nef:
    """A parsed file. The byte fields are views of it, empty where it lacks that part."""

    target: str
    models: tuple[Model, ...]
    kind: str = "NEF"  # or "folder", "KNE", "setup.bin", "fw_info.bin"
    header: Header = Header()
    fw_info: memoryview = field(default=EMPTY, repr=False)
    all_models: memoryview = field(default=EMPTY, repr=False)  # or the KNE
    data: memoryview = field(default=EMPTY, repr=False)  # the whole file; empty for a folder
    all_models_offset: int = 0  # in `data`
    fw_info_offset: int = 0
    # What a KNE states for the whole file; running a model goes by its own `segments`.
    buffers: Mapping[str, Segment] = field(default_factory=dict)

    def model(self, model_id: int | None = None) -> Model:
        """The model with this id, which may be left out if there is only one."""
        if model_id is None and len(self.models) == 1:
            return self.models[0]
        for model in self.models:
            if model.id == model_id:
                return model
        ids = ", ".join(str(model.id) for model in self.models)
        if model_id is None:
            raise InputError(
                f"the file holds several models ({ids}); choose one with --model or model_id"
            )
        raise InputError(f"the file has no model with id {model_id!r}; its ids are {ids}")
