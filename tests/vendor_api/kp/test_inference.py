import threading
import time

import numpy as np
import pytest

import kneron_mdl as km
from kneron_mdl import dram_formats, parser
from kneron_mdl._support.notices import KneronWarning
from kneron_mdl.vendor_api import kp
from kneron_mdl.vendor_api.kp.fifo import UNREAD_LIMIT
from tests.npu_sim import kl720_streams
from tests.runtime.networks import assert_same
from tests.vendor_api.kp.models import (
    connect,
    expected,
    fails,
    nef,
    picture,
    receive,
    rgb565,
    send,
    stored,
)

NO_PADDING = kp.PaddingMode.KP_PADDING_DISABLE
NO_RESIZE = kp.ResizeMode.KP_RESIZE_DISABLE


def numbers_left(group):
    kp.core.set_timeout(group, 1)
    numbers = []
    with fails(-7):
        while True:
            numbers.append(receive(group).header.inference_number)
    return numbers


@pytest.mark.parametrize("code", list(kp.ImageFormat)[1:-1], ids=str)
def test_each_image_format(group, code):
    frame = dram_formats.Frame.from_rgb(picture(), code.value)
    send(group, bytes(frame.data), width=32, height=20, image_format=code)
    assert_same(stored(receive(group)), expected(nef("KL520"), frame))


@pytest.mark.parametrize(
    ("mode", "name"),
    [(0xFF, "none"), (2, "sub128"), (3, "div2"), (4, "none"), (5, "sub128"), (7, "sub128-div2")],
)
def test_each_normalization(group, mode, name):
    send(group, normalize_mode=kp.NormalizeMode(mode))
    assert_same(stored(receive(group)), expected(nef("KL520"), picture(), normalize=name))


@pytest.mark.parametrize(
    ("mode", "name", "height", "top", "bottom"),
    [(1, "stretch", 12, 0, 0), (2, "corner", 7, 0, 5), (3, "center", 7, 2, 3)],
)
def test_each_padding_and_its_report(mode, name, height, top, bottom):
    group, rgb = connect("KL720"), picture(24, 14)
    send(group, rgb565(rgb), padding_mode=kp.PaddingMode(mode))
    result = receive(group)
    assert_same(stored(result), expected(nef("KL720"), rgb, resize=name))
    wanted = kp.HwPreProcInfo(24, 14, 12, height, top, bottom, 0, 0, 12, 12)
    assert result.header.hw_pre_proc_info_list == [wanted]


def test_each_crop_has_a_result(group):
    boxes = [kp.InferenceCropBox(7, 4, 2, 16, 16), kp.InferenceCropBox(3, np.int32(8), 0, 24, 16)]
    send(group, number=9, inference_crop_box_list=boxes)
    for box, pad_right in zip(boxes, (4, 0), strict=True):
        result = receive(group)
        header, report = result.header, result.header.hw_pre_proc_info_list[0]
        assert (header.inference_number, header.crop_number) == (9, box.crop_box_index)
        assert (report.img_width, report.pad_right, report.crop_area) == (box.width, pad_right, box)
        crop = (box.x, box.y, box.width, box.height)
        assert_same(stored(result), expected(nef("KL520"), picture(), crop=crop))


def test_an_image_is_copied_when_it_is_given_and_when_it_is_sent(group):
    image = rgb565(picture())
    node = kp.GenericInputNodeImage(image)
    image[:] = 0
    request = kp.GenericImageInferenceDescriptor(model_id=5)
    request.input_node_image_list = [node]
    for seed in (1, 2):
        kp.inference.generic_image_inference_send(group, request)
        node.image = rgb565(picture(16, 12, seed))
    for rgb in (picture(), picture(16, 12, 1)):
        assert_same(stored(receive(group)), expected(nef("KL520"), rgb))


@pytest.mark.parametrize(
    "options",
    [
        {"image": picture()},
        {"image": np.zeros((20, 32, 2), np.float32)},
        {"image": "cat.jpg"},
        {"image": bytes(1280)},
        {"image": bytes(1279), "width": 32, "height": 20},
        {"image_format": kp.ImageFormat.KP_IMAGE_FORMAT_UNKNOWN},
        {"padding_mode": 9},
        {"model_id": 6},
        {"inference_crop_box_list": [kp.InferenceCropBox(0, 0, 0, 16, 16)] * 5},
        {"inference_crop_box_list": [kp.InferenceCropBox(0, 0.5, 0, 16, 16)]},
    ],
)
def test_what_the_host_refuses_fails_at_once(group, options):
    with fails(12):
        send(group, **options)
    assert numbers_left(group) == []


@pytest.mark.parametrize(
    ("options", "code"),
    [
        ({"image": np.zeros((20, 33, 2), np.uint8)}, 23),
        ({"resize_mode": NO_RESIZE, "padding_mode": NO_PADDING}, 107),
        ({"resize_mode": NO_RESIZE}, 108),
        ({"inference_crop_box_list": [kp.InferenceCropBox(0, 20, 0, 16, 16)]}, 112),
        ({"inference_crop_box_list": [kp.InferenceCropBox()]}, 112),
    ],
)
def test_what_the_firmware_refuses_comes_in_place_of_the_result(group, options, code):
    send(group, **options)
    send(group, rgb565(picture(12, 8)), number=1, resize_mode=NO_RESIZE, padding_mode=NO_PADDING)
    with fails(code):
        receive(group)
    assert numbers_left(group) == [1]


def test_a_small_image_runs_with_a_warning(group):
    with pytest.warns(KneronWarning, match="code 22"):
        send(group, rgb565(picture(8, 8)))
    assert numbers_left(group) == [0]


def test_data_inference_with_two_inputs_and_cpu_knots():
    model, formula = kl720_streams.with_knots()
    group = kp.core.connect_devices([0])
    kp.core.load_model(group, parser.build_nef([model]))
    a, b = np.random.default_rng(0).integers(-40, 40, (2, 16, 2, 3), np.int8)
    nodes = [kp.GenericInputNodeData(q.transpose(1, 2, 0).tobytes()) for q in (a, b)]

    def send_data(nodes):
        request = kp.GenericDataInferenceDescriptor(3, model.id, nodes)
        kp.inference.generic_data_inference_send(group, request)

    kp.inference.profile_set_enable(group, True)
    send_data(nodes)
    result = kp.inference.generic_data_inference_receive(group)
    assert result.header.inference_number == 3
    np.testing.assert_array_equal(stored(result)[0][0], formula(a.astype(int), b.astype(int))[0])
    (profile,) = kp.inference.profile_get_statistics(group).model_statistic_list
    assert (profile.model_id, profile.inference_count, profile.cpu_op_count) == (model.id, 1, 2)
    assert profile.avg_inference_ms > 0

    for wrong in (nodes[:1], [nodes[0], kp.GenericInputNodeData(bytes(95))]):
        with fails(12):
            send_data(wrong)
    send_data(nodes)
    with fails(32):
        receive(group)
    kp.core.store_ddr_management_attributes(group, kp.DdrManageAttributes(input_buffer_count=1))
    with fails(42):
        send_data(nodes)


@pytest.mark.parametrize("home", [kp, kp.v1], ids=["1.x", "kp.v1"])
def test_the_calls_of_version_1(group, home):
    descriptor = kp.core.get_model_info(group, 5)
    model = descriptor.models[0]
    assert (model.width, model.height, model.channel) == (12, 8, 3)
    header = home.GenericRawImageHeader(model_id=model.id, inference_number=4)
    code = kp.ImageFormat.KP_IMAGE_FORMAT_RGB565
    home.inference.generic_raw_inference_send(group, header, rgb565(picture()), code)
    result = home.inference.generic_raw_inference_receive(group, header, descriptor)
    assert (header.width, result.header.hw_pre_proc_info.img_height) == (32, 20)
    wanted = expected(nef("KL520"), picture())
    assert_same(stored(result), wanted)

    tensor = km.load(nef("KL520")).models[0].inputs[0]
    options = dram_formats.Preprocessing(resize="corner")
    data = bytes(dram_formats.preprocess_to_dram(picture(), tensor, "KL520", options))
    header = home.GenericRawBypassPreProcImageHeader(model.id, 0, len(data))
    home.inference.generic_raw_inference_bypass_pre_proc_send(group, header, data)
    result = home.inference.generic_raw_inference_bypass_pre_proc_receive(group, header, descriptor)
    assert_same(stored(result), wanted)


def test_a_receive_waits_out_the_timeout(group):
    kp.core.set_timeout(group, 60)
    began = time.monotonic()
    with fails(-7):
        receive(group)
    assert time.monotonic() - began >= 0.06


def test_unread_results_are_bounded_and_a_reset_discards_them(group):
    kp.core.set_timeout(group, 1)
    for number in range(UNREAD_LIMIT):
        send(group, number=number)
    with fails(-7, "queue is full"):
        send(group)
    assert receive(group).header.inference_number == 0
    kp.core.reset_device(group, kp.ResetMode.KP_RESET_INFERENCE)
    send(group, number=99)
    assert numbers_left(group) == [99]


def test_frame_dropping_keeps_finished_results_and_the_newest_inputs(group):
    kp.inference.set_inference_configuration(group, kp.InferenceConfiguration(True))
    for number in range(100):
        send(group, number=number)
    assert numbers_left(group) == [0, 1, 2, 97, 98, 99]
    sizes = kp.DdrManageAttributes(0, 1280, 2, 0, 1)
    kp.core.store_ddr_management_attributes(group, sizes)
    for number in range(10):
        send(group, number=number)
    assert numbers_left(group) == [0, 8, 9]
    with fails(15):
        send(group, rgb565(picture(34)))


def test_a_sender_is_held_back_only_while_another_thread_receives(group):
    kp.core.set_timeout(group, 20)
    received, finish = threading.Event(), threading.Event()
    thread = threading.Thread(target=lambda: (receive(group), received.set(), finish.wait(30)))
    send(group)
    thread.start()
    assert received.wait(30)
    for _ in range(6):
        send(group)
    with fails(-7):
        send(group)
    finish.set()
    thread.join()
    send(group)
    assert len(numbers_left(group)) == 7


def test_threads_lose_and_mix_up_nothing():
    group = connect(ports=[5, 9])
    kp.core.set_timeout(group, 30_000)
    images = [rgb565(picture(seed=seed)) for seed in range(3)]
    wanted = [expected(nef("KL520"), picture(seed=seed)) for seed in range(3)]

    def send_all(first):
        for number in range(first, 300, 2):
            send(group, images[number % 3], number, 5)

    senders = [threading.Thread(target=send_all, args=(first,)) for first in (0, 1)]
    for sender in senders:
        sender.start()
    results = {result.header.inference_number: result for result in map(receive, [group] * 300)}
    for sender in senders:
        sender.join()
    for number in range(300):
        assert_same(stored(results[number]), wanted[number % 3])


def test_disconnecting_wakes_a_receiver(group):
    timer = threading.Timer(0.05, kp.core.disconnect_devices, [group])
    timer.start()
    with fails(-4):
        receive(group)
    timer.join()
