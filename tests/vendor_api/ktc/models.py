"""Small networks as scripts bring them, and their way through `analysis`."""

import numpy as np
import onnx

from kneron_mdl.vendor_api import ktc
from tests.runtime.networks import Net, samples

PICTURES = list(samples()[:, None])
(UNSEEN,) = samples(1, seed=2)[:, None]


def finished(net, *outputs):
    model = net.model(*outputs)
    del model.opset_import[1:]
    return onnx.shape_inference.infer_shapes(model)


def classifier(seed=0, shape=(1, 3, 8, 12)):
    """Gives a map, and five probabilities through a softmax that no NEF holds."""
    net = Net(shape, seed)
    hidden = net.node("Relu", "relu", net.conv("first", "x", 3, 8))
    mean = net.node("GlobalAveragePool", "mean", net.conv("second", hidden, 8, 5))
    net.node("Softmax", "scores", net.node("Flatten", "flat", mean))
    return finished(net, net.conv("map", hidden, 8, 6), "scores")


def analysed(model=None, model_id=32769, platform="520", pictures=PICTURES, **options):
    config = ktc.ModelConfig(model_id, "8b28", platform, onnx_model=model or classifier())
    config.analysis({"x": pictures}, **options)
    return config


def assert_close(got, wanted, share=0.04):
    """Each output within `share` of its largest value."""
    assert [x.shape for x in got] == [x.shape for x in wanted]
    for a, b in zip(got, wanted, strict=True):
        np.testing.assert_allclose(a, b, rtol=0, atol=share * np.abs(b).max())
