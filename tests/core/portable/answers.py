"""Ask every function of the parser header about every model of the files named, and print JSON."""

import json
import struct
import sys

from kneron_mdl.core import mdl_parser as mp
from kneron_mdl.core.container import Container


def exact(value):
    """Floats as their float32 bits, so that printing cannot round them."""
    if isinstance(value, float):
        return "f%08x" % struct.unpack("<I", struct.pack("<f", value))
    if isinstance(value, dict):
        return {name: exact(item) for name, item in value.items()}
    if isinstance(value, (tuple, list, bytes)):
        return [exact(item) for item in value]
    return value


def tensors(session, hdl, count):
    return [
        {
            "fmt": mp.mdl_parse_get_fmt(hdl, i),
            "shape": mp.mdl_parse_get_shape(hdl, i),
            "addr": mp.mdl_parse_get_out_addr(session, hdl, i),
            "len": mp.mdl_parse_get_out_len(hdl, i),
            "const_addr": mp.mdl_parse_get_const_data_addr(hdl, i),
            "const_len": mp.mdl_parse_get_const_data_len(hdl, i),
            "cells": [
                mp.mdl_parse_get_quant_vector_cell(hdl, i, q)
                for q in range(mp.mdl_parse_get_quant_vector_len(hdl, i))
            ],
        }
        for i in range(count)
    ]


def node_tensors(session, node):
    questions = (
        (mp.mdl_parse_get_inputs_tensor_hdl, mp.mdl_parse_get_inputs_tensor_cnt),
        (mp.mdl_parse_get_outputs_tensor_hdl, mp.mdl_parse_get_outputs_tensor_cnt),
        (mp.mdl_parse_get_consts_tensor_hdl, mp.mdl_parse_get_consts_tensor_cnt),
    )
    return [tensors(session, handle(node), count(node)) for handle, count in questions]


def knot(session, node, k):
    info = mp.mdl_parse_get_cpu_operator_info(node, k)
    weights = mp.mdl_parse_get_cpu_weights(node, k)
    inputs = mp.mdl_parse_get_cpu_inputs_tensor_hdl(node, k)
    outputs = mp.mdl_parse_get_cpu_outputs_tensor_hdl(node, k)
    return {
        "info": info and info[1:],
        "params": info and mp.mdl_parse_get_cpu_params(info[0], info[1]),
        "weights": weights if weights == -1 else [w[:3] + (bytes(w[3][:]),) for w in weights],
        "inputs": tensors(session, inputs, mp.mdl_parse_get_cpu_inputs_tensor_len(node, k)),
        "outputs": tensors(session, outputs, mp.mdl_parse_get_cpu_outputs_tensor_len(node, k)),
    }


def answers(session):
    nodes = [mp.mdl_parse_get_node(session, kind) for kind in range(mp.TOTAL_MDL_NODES)]
    cpu = nodes[mp.MDL_CPU_NODE]
    found = {
        "target": mp.mdl_parse_get_target_id(session),
        "ency_mode": mp.mdl_parse_get_ency_mode(session),
        "ency_key": mp.mdl_parse_get_ency_key(session),
        "addressing": mp.mdl_parse_get_addressing_mode(session),
        "segments": [
            (mp.mdl_parse_get_seg_addr(session, seg), mp.mdl_parse_get_seg_len(session, seg))
            for seg in range(mp.TOTAL_SEGS)
        ],
        "has_node": [node is not None for node in nodes],
        "nodes": [node_tensors(session, node) for node in nodes],
        "knots": [knot(session, cpu, k) for k in range(mp.mdl_parse_get_cpu_knot_count(cpu))],
    }
    found["close"] = mp.mdl_parser_close(session)
    return found


def file_answers(path):
    """By model: its id, its label and the answers."""
    with open(path, "rb") as file:
        if path.endswith("setup.bin"):
            return exact([(0, "", answers(mp.mdl_parser_open(file)))])
        container = Container(file)
        models = range(len(container))
        return exact(
            [(container.model_id(k), container.name(k), answers(container.open(k))) for k in models]
        )


if __name__ == "__main__":
    print(json.dumps([file_answers(path) for path in sys.argv[1:]]))
