"""The in-place parser, on both Pythons, against the construct parser."""

import json
import re

import pytest

from kneron_mdl import parser
from kneron_mdl.core import mdl_parser as mp
from kneron_mdl.core.chips import find_chip
from kneron_mdl.core.operator_options import options_table
from kneron_mdl.parser.flat_setup import setup_fields
from kneron_mdl.parser.operators import DATA_TYPES
from tests.core.portable import answers

SEGMENTS = ("", "input", "output", "work", "commands", "weights", "setup")
ENCRYPTION = {"none": 0, "efuse": 1, "customer key": 2, "unknown": -1}


def constant_address(model, tensor):
    if not tensor.data:
        return 0
    if model.generation == "kne":
        return tensor.address - model.segments["constants"].address
    setup = model.segments["setup"].address if "setup" in model.segments else 0
    return setup + bytes(model.setup).index(tensor.data)


def expected_tensors(model, tensors):
    return [
        {
            "fmt": getattr(mp, "DRAM_FMT_" + t.layout, mp.DRAM_FMT_UNKNOWN),
            "shape": (t.shape + (1, 1, 1))[:4] if len(t.shape) <= 4 else -1,
            "addr": t.address,
            "len": t.size,
            "const_addr": constant_address(model, t),
            "const_len": len(t.data or b""),
            "cells": [(q, t.scale[q], t.radix[q]) for q in range(len(t.scale))],
        }
        for t in tensors
    ]


def expected_knot(model, knot):
    if knot.op_type is None:
        version = model.generation == "kne" and (3, 0, 17)
        names = ["NONE"] + [
            (options_table(t, version or None) or "-").split()[0] for t in range(1, 99)
        ]
        kind = knot.options_type or "NONE"
        info, params = (knot.opcode, knot.name, names.index(kind), kind), dict(knot.options) or -1
    else:
        info, params = (knot.opcode, knot.operator, 0, "NONE"), dict(knot.options)
        params["op_type"] = knot.op_type
        params.pop("mode", None)
    return {
        "info": info,
        "params": params,
        "weights": [
            (w.name, w.shape, DATA_TYPES.index(w.dtype), bytes(w.data)) for w in knot.weights
        ],
        "inputs": expected_tensors(model, knot.inputs),
        "outputs": expected_tensors(model, knot.outputs),
    }


def expected_answers(model):
    inputs, outputs = expected_tensors(model, model.inputs), expected_tensors(model, model.outputs)
    known = SEGMENTS[:4] if model.generation == "kne" else SEGMENTS
    segments = [model.segments.get(name) if name in known else None for name in SEGMENTS]
    header = setup_fields(model.setup)["header"] if model.generation == "flatbuffers" else {}
    return {
        "target": find_chip(model.target).target_id,
        "ency_mode": ENCRYPTION[model.encryption],
        "ency_key": bytes(header.get("encrypt_info", {}).get("key", b"")) or -1,
        "addressing": mp.ADDR_MODE_ABS if model.addressing == "absolute" else mp.ADDR_MODE_REL,
        "segments": [(s.address, s.size) if s else (0, 0) for s in segments],
        "has_node": [True, True, bool(model.cpu_knots), bool(model.constants)],
        "nodes": [
            [inputs, inputs, []],
            [outputs, outputs, []],
            [[], [], []],
            [[], [], expected_tensors(model, model.constants)],
        ],
        "knots": [expected_knot(model, knot) for knot in model.cpu_knots],
        "close": 0,
    }


@pytest.fixture(params=["own", "vendor"])
def paths(request, own_files):
    if request.param == "own":
        return list(own_files.values())
    shared = request.getfixturevalue("shared")
    found = [path for end in (".nef", ".kne", "setup.bin") for path in shared.rglob("*" + end)]
    assert len(found) >= 14
    return sorted(found)


@pytest.mark.parametrize("python", ["MicroPython", "CPython"])
def test_every_function_agrees_with_the_host_parser(request, python, paths):
    if python == "CPython":
        found = [answers.file_answers(str(path)) for path in paths]
    else:
        found = json.loads(request.getfixturevalue("micropython")(answers.__file__, *paths))
    for path, answered in zip(paths, found, strict=True):
        models = parser.load(path).models
        expected = answers.exact([(m.id, m.name, expected_answers(m)) for m in models])
        assert answered == expected, path.name


def test_every_name_of_the_c_header_exists_with_its_value(shared):
    text = (shared / "api" / "mdl_parser_api.h.txt").read_text()
    text = re.sub(r"/\*.*?\*/", "", text, flags=re.DOTALL)
    constants = {}
    for body in re.findall(r"enum \{(.*?)\}", text, re.DOTALL):
        value = -1
        for name, stated in re.findall(r"(\w+)(?: = (-?\d+))?", body):
            value = constants[name] = int(stated) if stated else value + 1
    assert len(constants) == 50
    assert {name: getattr(mp, name) for name in constants} == constants
    functions = re.findall(r"(mdl_parser?_\w+)\(", text)
    assert len(functions) == 29
    assert all(callable(getattr(mp, name)) for name in functions)
