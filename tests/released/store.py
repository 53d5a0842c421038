"""Has the present code store one small file of each format, as a release records them here.

python -m tests.released.store tests/released/COMMIT.zip
"""

import os
import shutil
import struct
import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx.parser
from PIL import Image

import firmware_bridge as bridge
import kneron_mdl as km
from firmware_bridge.virtual import DirectLink, VirtualBoard
from kneron_mdl import compiler, parser
from kneron_mdl.runtime.evaluation import evaluate

PICTURE_TIME = 1_700_000_000  # a journal knows a picture by its path, size and time of change
NETWORK = """
<ir_version: 8, opset_import: ["": 13]>
classifier (float[1, 3, 8, 8] x) => (float[1, 2] y) {
    sums = Conv<pads = [1, 1, 1, 1]>(x, kernel)
    features = Relu(sums)
    means = GlobalAveragePool(features)
    flat = Flatten(means)
    y = MatMul(flat, matrix)
}
"""


def finetune(epochs):
    options = compiler.TrainingOptions(batch_size=4)
    return km.finetune("model.nef", "pictures", options, epochs=epochs, checkpoint="checkpoint")


def _write_inputs():
    random = np.random.default_rng(0)
    network = onnx.parser.parse_model(NETWORK)
    for name, shape in (("kernel", (8, 3, 3, 3)), ("matrix", (8, 2))):
        weights = random.normal(0, 0.3, shape).astype(np.float32)
        network.graph.initializer.append(onnx.numpy_helper.from_array(weights, name))
    onnx.save(network, "model.onnx")
    np.save("samples.npy", random.uniform(-0.5, 0.5, (4, 3, 8, 8)).astype(np.float32))
    for index in range(10):
        path = Path("pictures", ("dark", "light")[index % 2], f"{index}.png")
        path.parent.mkdir(parents=True, exist_ok=True)
        pixels = random.integers(0, 128, (8, 8, 3), np.uint8) + 128 * (index % 2)
        Image.fromarray(pixels).save(path)
        os.utime(path, (PICTURE_TIME, PICTURE_TIME))


def _store():
    samples = np.load("samples.npy")
    compiler.compile_model("model.onnx", samples, model_id=7).save("model.nef")
    with km.Session("model.nef") as session:
        np.save("outputs.npy", session.run(samples)[0])
    parser.extract("model.nef", "extracted")
    km.Session("model.onnx", calibration=samples, cache_dir="cache").close()
    with km.Session("model.onnx", auto_compile=len(samples), records_file="ranges.json") as session:
        session.run(samples)
        session.records.wait()
    evaluate("model.nef", "pictures", out="evaluation", jobs=1)
    finetune(epochs=2)
    board = VirtualBoard("KL520", "flash.img")
    stub = struct.pack("<II", 0x10108000, 0x10100009)
    bridge.flash(bridge.plan_flash("model.nef", stub=stub), DirectLink(board))
    board.close()


if __name__ == "__main__":
    archive = Path(sys.argv[1]).resolve().with_suffix("")
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        _write_inputs()
        _store()
        shutil.make_archive(str(archive), "zip")
        os.chdir(archive.parent)
