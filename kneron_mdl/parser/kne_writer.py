"""Rearranging the models of KNE files. Every stored field of a model is kept."""

from collections.abc import Iterator, Sequence

from kneron_mdl.core.errors import InputError, UnsupportedError
from kneron_mdl.parser.fields import Fields, encode
from kneron_mdl.parser.kne import SCHEMA, all_cores, kne_fields, kne_version, union_tables
from kneron_mdl.parser.model import Core, Model
from kneron_mdl.parser.nef import Nef

_ALIGNMENT = 64


def build_kne(choices: Sequence[tuple[Nef, int, Model]]) -> bytearray:
    """A KNE from (file, a model's id there, that model with a new id or new core bytes)."""
    files = {id(nef): kne_fields(nef.all_models) for nef, _, _ in choices}
    versions = {kne_version(nef.all_models) for nef, _, _ in choices}
    if len(versions) > 1:
        listed = " and ".join(".".join(map(str, version)) for version in sorted(versions))
        raise UnsupportedError(f"KNE files of the schemas {listed} cannot be merged")
    new_ids = {(id(nef), old_id): model.id for nef, old_id, model in choices}
    models = []
    for nef, old_id, model in choices:
        stored = files[id(nef)]["models"][[each.id for each in nef.models].index(old_id)]
        header = stored["header"] | {"id": model.id}
        lender = header.get("wt_ref_model_id", -1)
        if lender != -1 and (id(nef), lender) not in new_ids:
            raise InputError(f"model {old_id} uses the weights of model {lender}; keep both")
        if lender != -1:
            header["wt_ref_model_id"] = new_ids[id(nef), lender]
        cores = _with_bytes(stored.get("cores", []), all_cores(model.cores))
        models.append(stored | {"header": header, "cores": cores})
    first = next(iter(files.values()))
    # As in the vendor's merge, the file states the first model's buffers, whatever the others need.
    header = first["header"] | {"buffer_info": models[0]["header"].get("buffer_info")}
    fields = first | {"header": header, "models": models}
    return encode(fields, SCHEMA, union_tables(versions.pop()), _ALIGNMENT)


def _with_bytes(stored: list[Fields], cores: Iterator[Core]) -> list[Fields]:
    """The stored cores with the commands and weights of `cores`, which come in the same order."""
    result = []
    for fields in stored:
        core, fields = next(cores), dict(fields)
        content = {"cmd": core.commands, "weight": core.weights}
        for name, parameters in fields.get("eu_params", {}).items():
            if name == "NPUEUParams":
                fields["eu_params"] = {name: parameters | content}
            elif "npu_params" in parameters:
                inner = {"npu_params": parameters["npu_params"] | content}
                fields["eu_params"] = {name: parameters | inner}
        if "exe_unit" in fields:
            fields["exe_unit"] = _with_bytes(fields["exe_unit"], cores)
        result.append(fields)
    return result
