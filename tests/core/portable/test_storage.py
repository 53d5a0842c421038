import io

from kneron_mdl.core.errors import DeviceError, FormatError, InputError
from kneron_mdl.core.storage import part, view
from tests.core.portable.helpers import BlockDevice, raised

DATA = bytes(range(256))


def test_bytes_files_and_block_devices_slice_alike():
    for source in (DATA, io.BytesIO(DATA), BlockDevice(DATA)):
        inner = part(part(view(source), 10, 200), 5, 190)
        assert len(inner) == 190
        for start, stop in ((0, 4), (40, 180), (188, 300), (9, 9), (200, 204)):
            assert bytes(inner[start:stop]) == DATA[15:205][start:stop]
        assert bytes(inner[:]) == DATA[15:205]
        raised(FormatError, part, inner, 100, 91)
        raised(FormatError, part, inner, -1, 4)


def test_a_block_is_read_once_and_a_failure_is_reported():
    device = BlockDevice(DATA)
    data = view(device)
    assert bytes(data[0:4] + data[8:12]) == DATA[0:4] + DATA[8:12]
    assert device.blocks_read == 1
    device.status = -5
    assert "block 2" in raised(DeviceError, lambda: data[128:132])


def test_a_path_is_not_taken_for_a_files_bytes():
    assert "an open file" in raised(InputError, view, "model.nef")
