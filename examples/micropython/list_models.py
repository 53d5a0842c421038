"""List every model and tensor of a NEF or a KNE, leaving the file where it is.

micropython list_models.py models_720.nef
"""

import sys

from kneron_mdl.core import mdl_parser as mp
from kneron_mdl.core.container import Container


def print_tensors(session: object) -> None:
    for role, node_type in (("input", mp.MDL_IN_NODE), ("output", mp.MDL_OUT_NODE)):
        node = mp.mdl_parse_get_node(session, node_type)
        tensors = mp.mdl_parse_get_outputs_tensor_hdl(node)
        for index in range(mp.mdl_parse_get_outputs_tensor_cnt(node)):
            tensor = mp.mdl_parse_get_tensor(tensors, index)
            cell = mp.mdl_parse_get_quant_vector_cell(tensors, index, 0)
            if tensor is None or cell == -1:
                print(" ", role, index, "is damaged")
                continue
            print(" ", role, index, tensor.shape, tensor.layout, "at", hex(tensor.address), end=" ")
            print("scale %.5f radix %d" % cell[1:])


def main(path: str) -> None:
    with open(path, "rb") as file:
        container = Container(file)
        for position in range(len(container)):
            session = container.open(position)
            knots = mp.mdl_parse_get_cpu_knot_count(mp.mdl_parse_get_node(session, mp.MDL_CPU_NODE))
            print("model", container.model_id(position), session.chip.name, "CPU knots:", knots)
            print_tensors(session)
            mp.mdl_parser_close(session)


if __name__ == "__main__":
    main(sys.argv[1])
