"""Decoding and encoding tensors, against one transposing copy in numpy."""

import sys
from functools import partial

import numpy as np
from _timing import best_times, report

from kneron_mdl import dram_formats, native
from kneron_mdl.parser import Tensor

DECODED = (("KL520", "16W1C8B"), ("KL720", "16W1C8B"), ("KL720", "1W16C8B"))
DECODED += (("KL720", "8W1C16B"), ("KL630", "16W1C8BHL"), ("KL730", "1W16C8BHL_CH_COMPACT"))
ENCODED = (("KL520", "4W4C8B"), ("KL720", "4W4C8B"), ("KL720", "16W1C8B"))
ENCODED += (("KL720", "1W16C8B"), ("KL630", "4W4C8BHL"))


def transposed(array: np.ndarray, axes: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    return array.transpose(axes).astype(dtype, order="C")


def compare(what: str, ours: partial, plain: partial) -> bool:
    times = best_times({"ours": ours, "plain": plain})
    return report(f"{what} ({times['ours'] * 1e3:.2f} ms)", times["ours"] / times["plain"], 3)


def decoding(chip: str, layout: str) -> bool:
    tensor = Tensor("", (1, 255, 80, 80), layout, (4,), (0.93,))
    q = np.random.default_rng(0).integers(
        -128, 128, tensor.shape, dram_formats.stored_dtype(tensor)
    )
    # The plain copy starts from the axis order that the layout has in memory.
    order = (0, 2, 3, 1) if layout.startswith("1W") else (0, 2, 1, 3)
    plain = partial(transposed, transposed(q, order, q.dtype), np.argsort(order), np.float32)
    ours = partial(dram_formats.decode, dram_formats.pack(q, tensor, chip), tensor, chip)
    return compare(f"decode 255x80x80, {chip} {layout}", ours, plain)


def encoding(chip: str, layout: str) -> bool:
    tensor = Tensor("", (1, 4, 640, 640), layout, (7,), (0.93,))
    x = np.random.default_rng(0).uniform(-1, 1, tensor.shape).astype(np.float32)
    plain = partial(transposed, x, (0, 2, 3, 1), dram_formats.stored_dtype(tensor))
    ours = partial(dram_formats.encode, x, tensor, chip)
    return compare(f"encode 4x640x640, {chip} {layout}", ours, plain)


def show_input_times() -> None:
    tensor = Tensor("", (1, 3, 224, 224), "4W4C8B", (7,), (1.0,))
    rng = np.random.default_rng(0)
    x, picture = rng.random(tensor.shape, np.float32), rng.integers(0, 256, (480, 640, 3), np.uint8)
    jobs = {
        "quantise 3x224x224": partial(dram_formats.quantize, x, tensor),
        "pre-process 640x480 to 224x224": partial(
            dram_formats.preprocess, picture, tensor, "KL520"
        ),
    }
    for name, seconds in best_times(jobs, 200).items():
        print(f"{name}: {seconds * 1e6:.0f} us")


def main() -> int:
    print(
        f"Times relative to a.transpose(...).astype(t, order='C'); C kernels: {native.available()}"
    )
    met = [decoding(*case) for case in DECODED] + [encoding(*case) for case in ENCODED]
    show_input_times()
    return int(not all(met))


if __name__ == "__main__":
    sys.exit(main())
