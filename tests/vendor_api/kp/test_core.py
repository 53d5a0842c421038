import json
from dataclasses import replace

import pytest

import kneron_mdl as km
from kneron_mdl import parser
from kneron_mdl.runtime import register_provider
from kneron_mdl.vendor_api import kp
from kneron_mdl.vendor_api.kp.dongles import Settings, configure
from tests.parser.samples import flat_model
from tests.runtime.networks import Board, assert_same, compiled
from tests.vendor_api.kp.models import connect, expected, fails, nef, picture, receive, send, stored

KL520, KL720 = kp.ProductId.KP_DEVICE_KL520, kp.ProductId.KP_DEVICE_KL720


def scan():
    return kp.core.scan_devices().device_descriptor_list


def ports(product=None):
    return [each.usb_port_id for each in scan() if product in (None, each.product_id)]


def test_a_scan_finds_two_of_each_chip_with_the_likely_one_first():
    assert [each.product_id for each in scan()] == [KL520, KL520, KL720, KL720]
    assert scan()[0].link_speed == kp.UsbSpeed.KP_USB_SPEED_HIGH
    configure(Settings(likely_chip="KL720"))
    assert [each.product_id for each in scan()] == [KL720, KL720, KL520, KL520]
    assert json.loads(str(kp.core.scan_devices()))["0"] == {
        "usb_port_id": 5,
        "vendor_id": "0x3231",
        "product_id": "0x720",
        "link_speed": "UsbSpeed.KP_USB_SPEED_SUPER",
        "kn_number": "0x51A00005",
        "is_connectable": True,
        "usb_port_path": "1-1",
        "firmware": "KDP2 Comp/F",
    }


@pytest.mark.parametrize(("chip", "product"), [("KL520", KL520), ("KL720", KL720)])
@pytest.mark.parametrize("way", ["zero", "first", "all", "by product"])
def test_each_way_of_connecting_runs_each_chip(chip, product, way):
    configure(Settings(checks_chip=way != "first"))
    chosen = {"zero": [0], "first": ports()[:1], "all": ports(), "by product": ports(product)}[way]
    group = connect(chip, chosen)
    assert (group.content.num_device, group.content.product_id) == (len(chosen), product)
    for number in range(5):
        send(group, number=number)
    results = [receive(group) for _ in range(5)]
    assert [result.header.inference_number for result in results] == [0, 1, 2, 3, 4]
    assert results[4].header.product_id == product
    assert_same(stored(results[4]), expected(nef(chip), picture()))


def test_a_chip_that_was_chosen_holds():
    configure(Settings(checks_chip=True))
    with fails(21, "port 5 has a KL520"):
        connect("KL720", ports(KL520))
    configure(Settings(["kl520", "720@81"]))
    assert ports() == [5, 81]
    with fails(29):
        kp.core.connect_devices(ports())
    with fails(21):
        connect("KL720")


@pytest.mark.parametrize(
    "devices", [["KL530"], ["KL999"], ["toaster"], ["sim@0"], ["sim@4", "sim@4"], ["sim"] * 21]
)
def test_wrong_devices_are_refused(devices):
    with pytest.raises(km.Error):
        configure(Settings(devices))


def test_a_device_is_busy_until_its_group_ends():
    group = kp.core.connect_devices([5])
    assert [each.is_connectable for each in scan()] == [False, True, True, True]
    with fails(28, "connected already"):
        kp.core.connect_devices([9, 5])
    assert kp.DeviceGroup(group.address).content.num_device == 1
    kp.core.disconnect_devices(group)
    kp.core.disconnect_devices(group)
    with fails(-4):
        kp.core.set_timeout(group, 1)
    kp.core.connect_devices_without_check([5, 9])  # dropped at once
    assert all(each.is_connectable for each in scan())


@pytest.mark.parametrize(("port_ids", "code"), [([], 26), ([77], 28), ([5, 5], 28), (5, 12)])
def test_connecting_fails_with_a_code(port_ids, code):
    with fails(code):
        kp.core.connect_devices(port_ids)


def test_the_exception_starts_as_scripts_expect_and_is_ours_too():
    with pytest.raises(km.Error) as caught:
        kp.core.connect_devices([77])
    assert caught.value.function_name == "connect_devices"
    assert str(caught.value).startswith(
        "Error raised in function: connect_devices. Error code: 28. "
        "Description: ApiReturnCode.KP_ERROR_CONNECT_FAILED_28 (no device is at port 77"
    )


def test_a_reboot_clears_the_device_and_any_file_is_firmware(group, tmp_path):
    assert (scan()[0].firmware, kp.core.get_model_info(group, 5).num_models) == ("KDP2 Comp/U", 1)
    kp.core.reset_device(group, kp.ResetMode.KP_RESET_REBOOT)
    with fails(20, "absent"):
        kp.core.load_firmware_from_file(group, str(tmp_path / "absent"), str(tmp_path))
    assert scan()[0].firmware == "KDP2 Loader"
    (tmp_path / "empty").touch()
    kp.core.load_firmware_from_file(group, str(tmp_path / "empty"), "")
    assert scan()[0].firmware == "KDP2 Comp/U"
    assert kp.core.get_model_info(group, 5).models == []
    with fails(35):
        send(group, model_id=5)


def test_system_information_and_the_log(group, tmp_path):
    assert json.loads(str(kp.core.get_system_info(group, 5))) == {
        "kn_number": "0x51A00005",
        "firmware_version": f"{kp.core.get_version()}-build.0",
    }
    with fails(10):
        kp.core.get_system_info(group, 9)
    (tmp_path / "log").write_text("earlier")
    kp.core.enable_firmware_log(group, 5, str(tmp_path / "log"))
    assert (tmp_path / "log").read_text() == "earlier"
    with fails(20):
        kp.core.enable_firmware_log(group, 5, str(tmp_path))


def test_models_that_do_not_load(group, tmp_path):
    with fails(20):
        kp.core.load_model_from_file(group, str(tmp_path / "absent.nef"))
    for data in (b"", b"<!DOCTYPE html><html></html>", nef("KL520")[:300]):
        with fails(21):
            kp.core.load_model(group, data)
    with fails(44, "KL530"):
        kp.core.load_model(group, parser.build_nef([flat_model("KL530")]))
    with fails(104, "--flash"):
        kp.core.load_model_from_flash(group)
    with fails(12):
        kp.core.load_encrypted_models(group, [])


def test_a_second_model_replaces_the_first(tmp_path):
    (tmp_path / "flash.nef").write_bytes(compiled(1))
    configure(Settings(flash=str(tmp_path / "flash.nef")))
    group = connect()
    send(group)
    kp.core.load_model_from_flash(group)
    send(group)
    assert_same(stored(receive(group)), expected(compiled(1), picture()))


def test_boards_take_turns_and_hold_one_model_at_a_time():
    models = [km.load(compiled(seed)).models[0] for seed in (0, 1)]
    both = parser.build_nef([models[0], replace(models[1], id=6)])
    board = Board()
    register_provider("bench", board)
    try:
        configure(Settings(["bench:a", "bench:b"]))
        group = kp.core.connect_devices(ports())
        kp.core.load_model(group, both)
        for model_id in (5, 5, 6):
            send(group, model_id=model_id)
        assert [each[:2] for each in board.opened] == [("a", 5), ("b", 5), ("a", 6)]
        assert board.open_count == 2
        for model_id in (5, 5, 6):
            assert_same(stored(receive(group)), expected(both, picture(), model_id))
        board.failure = km.DeviceError("unplugged")
        send(group, model_id=5)
        with fails(11, "unplugged"):
            receive(group)
        kp.core.disconnect_devices(group)
        assert board.open_count == 0
    finally:
        register_provider("bench", None)
