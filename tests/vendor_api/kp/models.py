"""Small models for each chip, and the steps that every test repeats."""

import functools
from contextlib import contextmanager

import numpy as np
import pytest

import kneron_mdl as km
from kneron_mdl import dram_formats, parser
from kneron_mdl.vendor_api import kp
from tests.npu_sim import kl720_streams
from tests.runtime import networks

CHW = kp.ChannelOrdering.KP_CHANNEL_ORDERING_CHW


@functools.cache
def nef(chip):
    """KL520: model 5, 12x8 in. KL720: model 1, 12x12 in. Both have two outputs."""
    if chip == "KL520":
        return networks.compiled()
    return parser.build_nef([kl720_streams.every_mode()[0]])


def picture(width=32, height=20, seed=0):
    return np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8)


def rgb565(rgb):
    data = dram_formats.Frame.from_rgb(rgb).data
    return np.frombuffer(data, np.uint8).reshape(*rgb.shape[:2], 2)


def connect(chip="KL520", ports=(0,)):
    group = kp.core.connect_devices(ports)
    kp.core.load_model(group, nef(chip))
    return group


def send(group, image=None, number=0, model_id=None, **options):
    node = kp.GenericInputNodeImage(rgb565(picture()) if image is None else image, **options)
    model_id = model_id or group.content.loaded_model_nef_descriptor.models[0].id
    request = kp.GenericImageInferenceDescriptor(number, model_id, [node])
    kp.inference.generic_image_inference_send(group, request)


def receive(group):
    return kp.inference.generic_image_inference_receive(group)


def stored(result):
    return [
        kp.inference.generic_inference_retrieve_fixed_node(index, result, CHW).ndarray
        for index in range(result.header.num_output_node)
    ]


def expected(source, rgb, model_id=None, **options):
    preprocessing = dram_formats.Preprocessing(**{"resize": "corner", **options})
    with km.Session(source, model_id) as session:
        return session.run_pictures(rgb, preprocessing=preprocessing, raw=True)


@contextmanager
def fails(code, match=None):
    with pytest.raises(kp.ApiKPException, match=match) as caught:
        yield
    assert caught.value.api_return_code == code
