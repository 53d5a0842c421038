import pytest

from firmware_bridge import StreamDecoder
from firmware_bridge.uart.monitor import Box, Frame

STREAM = (
    b"[12.345]RGB image inference result :\r\n[12.345]box count : 2\r\n"
    b"[12.346]Box 0 (x1, y1, x2, y2, score, class) = 10.0, 20.0, 110.0, 220.0, 0.912345, 0\r\n"
    b"camera \x1b warm\n"
    b"[12.346] Box 1 (x1, y1, x2, y2, score, class) = -1.0, 2.0, 3.0, 4.5, 0.500000, 17\n"
    b"NIR image inference result :\nbox count : 0\n"
    b"[13.000] RGB image inference result :\n[13.000] box count : 3\n"
)


@pytest.mark.parametrize("step", [1, 7, len(STREAM)])
def test_the_text_stream_is_decoded_however_it_is_cut(step):
    decoder = StreamDecoder()
    events = [e for at in range(0, len(STREAM), step) for e in decoder.feed(STREAM[at : at + step])]
    assert events + decoder.finish() == [
        "camera \x1b warm",
        Frame("RGB", 12.345, (Box(10, 20, 110, 220, 0.912345, 0), Box(-1, 2, 3, 4.5, 0.5, 17))),
        Frame("NIR", None, ()),
        Frame("RGB", 13.0, (), complete=False),
    ]
