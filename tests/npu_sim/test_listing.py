import re
import struct

import pytest
from hypothesis import given
from hypothesis import strategies as st

import kneron_mdl as km
from kneron_mdl.npu_sim import assemble, disassemble
from kneron_mdl.parser import build_nef
from tests.npu_sim import kl720_streams

# Random words are nearly all unknown, so most are drawn from where the known ones are.
WORDS = st.one_of(
    st.integers(0, 2**32 - 1),
    st.builds(
        lambda top, half, value: top | half << 16 | value,
        st.sampled_from([0x80000000, 0x8C000000, 0xE0000000, 0xF4000000]),
        st.integers(0x20, 0x25) | st.integers(0, 0x120),
        st.integers(0, 3) | st.integers(0, 0xFFFF),
    ),
    st.builds(lambda *n: (n[0] << 12 | n[1]) * 0x10001, st.integers(0, 8), st.integers(0, 0xFFF)),
)


@given(st.sampled_from(["KL520", "KL720"]), st.lists(WORDS, min_size=1, max_size=60))
def test_any_words_assemble_back(target, words):
    stream = struct.pack(f"<{len(words)}I", *words)
    assert assemble(disassemble(target, stream)) == stream


def test_a_listing_written_by_hand():
    text = """
        .target kl520
        conf FMAP0 row=49, col = 224   # both halves
        CONF GETW0.H sa=0x600a0000 queue=3
        CONV
        SYNC
        INTR code=0x81
    """
    words = struct.unpack("<5I", assemble(text))
    assert words == (0x806C00E0, 0x806D0031, 0x8C2F600A, 0x10086000, 0x00002081)


@pytest.mark.parametrize(("line", "message"), [
    ("JUMP", "no command 'JUMP'"),
    ("CONF NOWHERE x=1", "no register 'NOWHERE'"),
    ("CONF FMAP0 rows=1", "its fields: col, row"),
    ("CONF FMAP0 row=8192", "holds 0 to 8191"),
    ("CONF FMAP0.L row=1", "outside the half"),
    ("CONF FMAP0 row=1 row=2", "expected a new field=value"),
    ("CONF FMAP0 row=ten", "not a decimal or 0x number"),
    ("INC FMAP0 row=1", "no field 'inc'"),
    (".half 0x10000", "does not fit 16 bits"),
    (".target KL720", "is for the KL720"),
])  # fmt: skip
def test_mistakes_are_named_with_their_line(line, message):
    with pytest.raises(km.InputError, match=f"line 2: .*{message}"):
        assemble("NOP\n" + line, "KL520")


def test_other_chips_say_that_they_are_not_simulated():
    with pytest.raises(km.UnsupportedError, match="can be inspected but not simulated"):
        disassemble("KL530", bytes(4))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_disasm_then_asm(kneron, tmp_path, encoding):
    model, _ = kl720_streams.every_mode()
    (tmp_path / "a.nef").write_bytes(build_nef([model]))
    listing = kneron("disasm", tmp_path / "a.nef").stdout
    (tmp_path / "a.txt").write_text(listing, encoding, newline="\r\n")
    kneron("asm", tmp_path / "a.txt", "-o", tmp_path / "command.bin")
    assert (tmp_path / "command.bin").read_bytes() == model.commands
    assert kneron("disasm", tmp_path / "command.bin", "--target", "KL720").stdout == listing
    assert (
        "also an input"
        in kneron("asm", *[tmp_path / "a.txt", "-o", tmp_path / "a.txt"], status=1).stderr
    )


def test_real_streams_assemble_back_and_hold_nothing_unknown(corpus):
    models = [model for path in corpus.glob("*/*.nef") for model in km.load(path).models]
    streams = [(model.target, bytes(model.commands)) for model in models]
    streams.append(("KL520", (corpus / "kl520_resnet50_listing/command.bin").read_bytes()))
    assert len(streams) == 14
    for target, stream in streams:
        listing = disassemble(target, stream)
        assert not re.search(r"\.word|\.half", listing)
        assert assemble(listing) == stream


def vendor_lines(text):
    pattern = r"\[\d+\] +(?:\[(\d)\] )?\[0x(\w+)\] (\w+) *(?:\[(.*)\])?"
    for queue, offset, name, detail in re.findall(pattern, text):
        fields = {key: int(value, 0) for key, value in re.findall(r"(\w+)=(\w+)", detail)}
        if name == "CONF":
            name += " " + detail.split(",")[0].removeprefix("NPU_")
        elif detail in ("refetch", "wfc"):
            fields[detail] = 1
        elif ":" in detail:
            key, value = detail.split(": ")
            fields[{"tgt": "code"}.get(key, key)] = int(value, 16)
        if int(queue or 0):
            fields["queue"] = int(queue)
        yield int(offset, 16), name, fields


def test_the_vendors_listing_agrees_field_by_field(corpus):
    folder = corpus / "kl520_resnet50_listing"
    ours = []
    for line in disassemble("KL520", (folder / "command.bin").read_bytes()).splitlines()[1:]:
        offset, name = re.match(r"(\w+):  (CONF \w+|\w+)", line).groups()
        fields = {key: int(value, 0) for key, value in re.findall(r"(\w+)=(\w+)", line)}
        ours.append((int(offset, 16), name, fields))
    assert len(ours) > 15000
    assert ours == list(vendor_lines((folder / "command.txt").read_text()))
