"""Merging, picking and renumbering the models of files."""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from kneron_mdl._support.notices import warn
from kneron_mdl.core.errors import InputError, UnsupportedError
from kneron_mdl.parser.checks import capacity_findings
from kneron_mdl.parser.model import Model
from kneron_mdl.parser.nef import Header, Nef
from kneron_mdl.parser.reader import Source, load
from kneron_mdl.parser.writer import build_nef, check_company, wrap

# A model id, or (position of the file from 0, model id) where several files have that id.
ModelKey = int | tuple[int, int]


def combine(
    sources: Source | Sequence[Source],
    pick: Iterable[ModelKey] | None = None,
    renumber: Mapping[ModelKey, int] | None = None,
) -> bytes:
    """A NEF with the models of `sources`: all, or those of `pick` in that order.

    `pick` and the keys of `renumber` are the ids that the models have in their own files.
    """
    if isinstance(sources, str | os.PathLike | bytes | bytearray | memoryview | Nef):
        sources = [sources]
    nefs = [load(source) for source in sources]
    for nef in nefs:
        if not nef.all_models:
            raise InputError(f"a {nef.kind} alone has no commands or weights to combine")
    choices = [
        (nefs[position], old_id, replace(nefs[position].model(old_id), id=new_id))
        for (position, old_id), new_id in combined_ids(nefs, pick, renumber).items()
    ]
    check_company([model for _, _, model in choices])
    data = rebuild(choices, _shared_header([nef for nef, _, _ in choices]))
    for finding in capacity_findings(load(data, verify=False)):
        warn(finding.message)
    return data


def combined_ids(
    nefs: Sequence[Nef], pick: Iterable[ModelKey] | None, renumber: Mapping[ModelKey, int] | None
) -> dict[tuple[int, int], int]:
    """The id that `combine` gives each model it takes, by its file's position and its id there."""
    if pick is not None and not isinstance(pick, Iterable):
        raise InputError(f"pick takes a list of model ids, not {pick!r}")
    everything = [(position, model.id) for position, nef in enumerate(nefs) for model in nef.models]
    chosen = everything if pick is None else [_find(key, everything) for key in pick]
    if len(set(chosen)) < len(chosen):
        raise InputError("a model is picked twice; for a copy, give its file twice")
    new_ids = {_find(key, chosen): new_id for key, new_id in (renumber or {}).items()}
    return {key: new_ids.get(key, key[1]) for key in chosen}


def rebuild(choices: Sequence[tuple[Nef, int, Model]], header: Header | None) -> bytes:
    """A NEF from (file, a model's id there, that model as it is to be written)."""
    models = [model for _, _, model in choices]
    if not any(model.generation == "kne" for model in models):
        return build_nef(models, header)
    if not all(model.generation == "kne" for model in models):
        raise UnsupportedError("models from a KNE and from an all_models.bin cannot share a file")
    from kneron_mdl.parser.kne_writer import build_kne

    check_company(models)
    return wrap(models, b"", build_kne(choices), header)


def _find(key: ModelKey, among: list[tuple[int, int]]) -> tuple[int, int]:
    matches = [pair for pair in dict.fromkeys(among) if key in (pair, pair[1])]
    if len(matches) == 1:
        return matches[0]
    if matches:
        position, model_id = matches[-1]
        raise InputError(
            f"several files have a model {key}; say which, as {position + 1}:{model_id} on the "
            f"command line or ({position}, {model_id}) in Python"
        )
    wanted = f"{key[1]} in file {key[0] + 1}" if isinstance(key, tuple) else repr(key)
    ids = ", ".join(str(model_id) for _, model_id in among)
    raise InputError(f"there is no model {wanted}; the ids are {ids}")


def _shared_header(nefs: Sequence[Nef]) -> Header | None:
    """The first NEF's header. Its encryption holds for all models, so the files must agree."""
    locks = {
        (nef.header.encryption_mode, nef.header.encryption_mode and nef.header.kn_number)
        for nef in nefs
    }
    if len(locks) > 1:
        raise UnsupportedError(
            "files that are encrypted in different ways, or only some of them, cannot be merged"
        )
    return next((nef.header for nef in nefs if nef.kind == "NEF"), None)
