"""List every model and tensor of a NEF or a KNE, leaving the file where it is.

micropython list_models.py models_720.nef
"""

import gc
import sys

# Collecting often keeps the garbage of the imports from breaking up a small heap.
if sys.implementation.name == "micropython":
    gc.threshold(1024)

from kneron_mdl.core.container import Container
from kneron_mdl.core.description import INPUTS, KNOTS, OUTPUTS


def main(path: str) -> None:
    with open(path, "rb") as file:
        container = Container(file)
        for position in range(len(container)):
            model = container.open(position)
            knots = len(model.items(KNOTS))
            print("model", container.model_id(position), model.chip.name, "CPU knots:", knots)
            for role, kind in (("input", INPUTS), ("output", OUTPUTS)):
                for item in model.items(kind):
                    tensor = model.tensor(item)
                    print(" ", role, tensor.shape, tensor.layout, hex(tensor.address), end=" ")
                    print("scale %.5f radix %d" % tensor.cell(0))


if __name__ == "__main__":
    main(sys.argv[1])
