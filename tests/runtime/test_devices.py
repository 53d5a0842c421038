import importlib.metadata
import json

import numpy as np
import pytest

import kneron_mdl as km
from firmware_bridge.virtual import BoardOptions, VirtualBoard
from firmware_bridge.virtual.usb_backend import VirtualUsbBackend
from kneron_mdl.runtime import DeviceResult, Profile, list_devices, supported_operators
from kneron_mdl.runtime.devices import find_provider
from tests.npu_sim import kl720_streams
from tests.runtime import networks
from tests.runtime.networks import assert_same, compiled, split


def test_the_list_has_simulators_the_cpu_and_boards(board, kneron):
    devices = {device.name: device for device in list_devices()}
    kinds = {"sim:KL520": "simulator", "sim:KL720": "simulator", "cpu": "cpu", "bench:1": "board"}
    assert {name: devices[name].type for name in kinds} == kinds
    assert [devices[name].feature_level for name in kinds] == [2, 2, 2, 2]
    assert {"onnxruntime", "Softmax"} <= set(devices["cpu"].extensions)
    assert "bench:1" in kneron("devices").stdout
    listed = {row["name"]: row for row in json.loads(kneron("devices", "--json").stdout)}
    assert listed["bench:1"]["version"] == "1.2"


def test_the_installed_packages_are_searched_again_only_for_an_unknown_kind(monkeypatch):
    provider = find_provider("uart")
    searches = []
    monkeypatch.setattr(
        importlib.metadata, "entry_points", lambda group: searches.append(group) or ()
    )
    assert (find_provider("uart"), searches) == (provider, [])
    with pytest.raises(km.InputError, match=r"unknown device 'new'.*uart"):
        find_provider("new")
    assert len(searches) == 1


def test_one_failing_provider_does_not_hide_the_others(board, monkeypatch):
    def refuse():
        raise km.DeviceError("no driver")

    monkeypatch.setattr(board, "list_devices", refuse)
    with pytest.warns(km.KneronWarning, match="bench devices: no driver"):
        assert "cpu" in [device.name for device in list_devices()]


def test_every_device_gives_the_same_arrays(board, session):
    batch = networks.samples(2)
    picture = np.random.default_rng(0).integers(0, 256, (16, 24, 3), np.uint8)
    for device in ("cpu", "sim:kl520", board.list_devices()[0]):
        with km.Session(compiled(), device=device, device_options={"baud": 9600}) as other:
            assert_same(other.run(batch), session.run(batch))
            assert_same(other.run_pictures(picture), session.run_pictures(picture))
    assert (board.opened, board.open_count) == ([("1", 5, {"baud": 9600})], 0)


def test_a_board_may_preprocess_pictures_itself(on_board, monkeypatch):
    buffers = [bytes([3]) * tensor.size for tensor in on_board.model.outputs]
    monkeypatch.setattr(networks._Loaded, "run_pictures", lambda *_: DeviceResult(buffers))
    picture = np.zeros((4, 4, 3), np.uint8)
    assert all((q == 3).all() for q in on_board.run_pictures(picture, raw=True))
    buffers[1] = b"\0"
    with pytest.raises(km.DeviceError, match="returned too little"):
        on_board.run_pictures(picture)


def test_the_next_device_takes_over_and_the_error_is_kept(board):
    with pytest.warns(km.KneronWarning, match="nothing is plugged in"):
        session = km.Session(compiled(), device=["bench:absent", "sim"])
    assert session.device == "sim"
    assert isinstance(session.last_device_error, km.DeviceError)
    with pytest.raises(km.DeviceError, match="nothing is plugged in"):
        km.Session(compiled(), device="bench:absent")


def test_a_failed_run_fails_alone(board, on_board, x):
    assert on_board.last_device_error is None
    failure = board.failure = km.DeviceError("unplugged")
    assert on_board.run_async(x).exception(30) is failure
    board.failure = None
    assert len(on_board.run(x)) == 2
    assert on_board.last_device_error is failure


def test_a_board_does_not_show_layers(on_board):
    with pytest.raises(km.UnsupportedError, match="numpy or native"), on_board.watch(Profile()):
        pass


def unsupported(*arguments):
    return [each.op_type for each in supported_operators(*arguments) if not each.supported]


def test_supported_operators_of_a_source_model():
    for device in ("sim", "sim:KL720"):
        assert unsupported(split("Softmax"), device) == ["Softmax"]
    assert unsupported(split("Softmax"), "cpu") == []
    assert unsupported(split("Mystery", domain="example"), "cpu") == ["Mystery"]


def test_supported_operators_of_a_compiled_model(board):
    assert unsupported(compiled(), "sim") == []
    assert "Conv" in unsupported(compiled(), "sim:KL720")
    missing, _ = kl720_streams.every_mode(lambda text: text.replace("RELU mode=1", "RELU mode=4"))
    assert "sigmoid" in supported_operators(missing, "sim")[0].reason
    assert unsupported(kl720_streams.with_knots()[0], "sim") == []


def test_a_source_models_region_runs_on_the_virtual_board(x):
    backend = VirtualUsbBackend(VirtualBoard("KL520", options=BoardOptions(strap="flash")))
    data = networks.samples()
    options = {"device_options": {"backend": backend}, "calibration": data}
    with km.Session(split(), device=["usb", "sim"], **options) as session:
        assert session.device == "usb"
        assert_same(session.run(x), km.Session(split(), calibration=data).run(x))
        session.resize_input(0, (1, 3, 4, 4))
        assert (session.device, session.run(x[..., :4, :4])[0].shape) == ("usb", (1, 4, 4, 4))
