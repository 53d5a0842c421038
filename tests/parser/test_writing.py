import struct
from dataclasses import replace

import flatbuffers
import pytest
from flatbuffers import number_types
from hypothesis import given
from hypothesis import strategies as st

import kneron_mdl as km
from kneron_mdl.analysis.differences import diff
from kneron_mdl.npu_sim.isa import StreamBuilder, execution_order
from kneron_mdl.parser import PLACEHOLDERS, Segment, build_nef, check, combine, load
from kneron_mdl.parser.kne import kne_fields
from tests.parser import samples
from tests.parser.samples import files, flat_model, kne_bytes, kne_model, legacy_model, unplaced
from tests.parser.test_reading import rewritten

USES = {"GETW": "GETW0.sa", "RDMA": "RDMA0_SRC0.sa", "WDMA": "WDMA0_DST0.da"}


@pytest.mark.parametrize("target", ["KL520", "KL720"])
def test_a_legacy_model_comes_back(target):
    model = legacy_model(target, 7, name="net", version=3)
    nef = load(build_nef([model]))
    assert unplaced(nef.model()) == unplaced(model)
    assert (nef.model().id, nef.model().name, nef.model().version) == (7, "net", 3)
    assert nef.model().generation == "legacy"
    assert check(nef) == []


@pytest.mark.parametrize("target", ["KL720", "KL530", "KL630"])
def test_a_flatbuffers_model_comes_back(target):
    model = flat_model(target)
    loaded = load(build_nef([model])).model()
    assert unplaced(loaded)[:3] == unplaced(model)[:3]
    assert [knot.operator for knot in loaded.cpu_knots] == ["Mul", "MaxPool", "Softmax"]
    assert loaded.cpu_knots[0].weights == model.cpu_knots[0].weights
    assert loaded.cpu_knots[1].options == {**model.cpu_knots[1].options, "storage_order": 0}
    assert loaded.schema_version == (1, 2, 35)


def test_googles_library_reads_our_nef():
    data = files()["kl720.nef"]

    def child(table, slot):
        return flatbuffers.Table(data, table.Indirect(table.Pos + table.Offset(4 + 2 * slot)))

    root = flatbuffers.Table(data, struct.unpack_from("<I", data)[0])
    header, payload = child(root, 1), child(root, 3)
    assert header.GetSlot(4 + 2 * 1, 0, number_types.Int32Flags) == 1
    assert header.String(header.Pos + header.Offset(4 + 2 * 5)).startswith(b"kneron_mdl")
    assert child(header, 7).GetSlot(4, 0, number_types.Uint32Flags) == 1
    start, size = payload.Vector(payload.Offset(6)), payload.VectorLen(payload.Offset(6))
    assert start % 32 == 0
    assert data[start : start + size] == load(data).all_models


@pytest.mark.parametrize("name", ["kl520.nef", "kl720.nef", "kl720_flat.nef"])
def test_a_changed_model_gets_a_new_setup(name):
    model = load(files()[name]).models[0]
    outputs = (replace(model.outputs[0], scale=(1.75,)), model.outputs[1])
    changed = load(build_nef([replace(model, outputs=outputs, weights=memoryview(bytes(999)))]))
    assert changed.model().outputs[0].scale == (1.75,)
    assert len(changed.model().weights) == 999
    assert check(changed) == []


def test_what_cannot_be_written_is_refused():
    with pytest.raises(km.UnsupportedError, match=r"legacy setup\.bin cannot describe"):
        build_nef([flat_model()], generation="legacy")
    with pytest.raises(km.InputError, match="does not fit"):
        build_nef([legacy_model(version=2**32)])
    with pytest.raises(km.InputError, match="1 to 256 models"):
        build_nef([])


def moving_model(transfers, model_id=1):
    """A stream of transfers that writes only the register halves that change."""
    words, halves = [], {}
    numbers = {"GETW": 0x17, "RDMA": 0x07, "WDMA": 0x1B}
    for name, segment, offset in transfers:
        address = PLACEHOLDERS[segment] + offset
        for half, value in enumerate(divmod(address, 0x10000)[::-1]):
            if halves.get((name, half), 0) != value:
                words.append(1 << 31 | numbers[name] << 17 | half << 16 | value)
            halves[name, half] = value
        stream = StreamBuilder("KL520")
        stream.command(name)
        words += struct.unpack("<I", stream.to_bytes())
    model = legacy_model(model_id=model_id, weights=bytes(0x21000), work_size=0x21000)
    commands = struct.pack(f"<{len(words)}I", *words) + samples.idle_commands("KL520")
    return replace(model, commands=memoryview(commands))


def addresses(model):
    commands = execution_order("KL520", model.commands)
    return [(each.name, each[USES[each.name]]) for each in commands if each.name in USES]


OFFSETS = st.sampled_from([0, 0x10, 0x8000, 0xFFF0, 0x10000, 0x18000, 0x20010])
TRANSFERS = st.lists(
    st.tuples(st.just("GETW"), st.just("weights"), OFFSETS)
    | st.tuples(st.sampled_from(["RDMA", "WDMA"]), st.just("work"), OFFSETS)
    | st.tuples(st.just("WDMA"), st.just("output"), st.sampled_from([0, 0xC0])),
    max_size=12,
)


@given(TRANSFERS, st.integers(0, 0x20000))
def test_every_transfer_reaches_the_same_place_after_two_moves(transfers, neighbour_bytes):
    alone = build_nef([moving_model(transfers)])
    neighbour = build_nef([legacy_model(model_id=2, weights=bytes(neighbour_bytes))])
    for nef in (load(alone), load(combine([neighbour, alone]))):
        model = nef.model(1)
        wanted = [(name, model.segments[part].address + at) for name, part, at in transfers]
        assert addresses(model) == wanted
        assert check(nef) == []


def test_a_write_is_inserted_where_a_carry_appears():
    model = moving_model([("GETW", "weights", 0x10), ("GETW", "weights", 0xFFF0)])
    assert len(load(build_nef([model])).model().commands) == len(model.commands) + 4


def test_an_address_outside_the_model_cannot_be_moved():
    with pytest.raises(km.FormatError, match=r"model 1: command at 0x4: .* 0x30100000"):
        build_nef([moving_model([("RDMA", "work", 0x100000)])])


def test_outputs_inside_the_work_buffer_and_undeclared_memory_move_along():
    model = load(build_nef([moving_model([("WDMA", "work", 0x20010)])])).model()
    work = model.segments["work"]
    outputs = tuple(
        replace(each, address=each.address - model.outputs[0].address + work.address)
        for each in model.outputs
    )
    segments = {"work": Segment(work.address, 0x1000), "output": Segment(work.address, 304)}
    old = replace(model, segments={**model.segments, **segments}, outputs=outputs)
    old = replace(old, spare_bytes=0x20000)
    moved = load(build_nef([legacy_model(model_id=2), old])).model(1)
    start = moved.segments["work"].address
    assert start != work.address
    assert moved.outputs[0].address == start
    assert addresses(moved) == [("WDMA", start + 0x20010)]


def test_a_kl720_output_that_shares_the_work_buffer_stays_clear_of_the_commands():
    data = build_nef([legacy_model("KL720", work_size=16)])
    shared = samples.with_word(
        data, samples.record_offset(data, 6), load(data).model().outputs[0].address
    )
    assert check(load(combine([shared]))) == []


def test_picking_and_renumbering(tmp_path, kneron):
    source, out = tmp_path / "two.nef", tmp_path / "out.nef"
    source.write_bytes(files()["kl520.nef"])
    kneron("combine", source, "--model", 9, "--renumber", "9=0x20", "-o", out)
    assert unplaced(load(out).model(32)) == unplaced(load(source).model(9))
    assert "duplicate id" in kneron("combine", source, source, "-o", out, status=1).stderr
    assert "2:9" in kneron("combine", source, source, "--model", 9, "-o", out, status=1).stderr
    renumber = ["--renumber", "2:1=2", "--renumber", "2:9=3"]
    kneron("combine", source, source, *renumber, "-o", out)
    assert [model.id for model in load(out).models] == [1, 9, 2, 3]
    assert "also an input" in kneron("combine", source, "-o", source, status=1).stderr
    kneron("combine", source, "--renumber", "9", "-o", out, status=2)
    kneron("combine", source, "--renumber", "nine=1", "-o", out, status=2)


def test_files_that_cannot_be_merged():
    locked = rewritten(build_nef([legacy_model(model_id=5)]), encryption_mode=1)
    for other, first, words in [
        (files()["kl720.nef"], "kl520.nef", "different chips"),
        (files()["kl720_flat.nef"], "kl720.nef", "legacy and with a FlatBuffers"),
        (files()["legacy.setup.bin"], "kl520.nef", "no commands or weights"),
        (locked, "kl520.nef", "encrypted in different ways"),
    ]:
        with pytest.raises(km.Error, match=words):
            combine([files()[first], other])
    with pytest.raises(km.UnsupportedError, match="would have to move, but it is encrypted"):
        combine([locked, locked], renumber={(1, 5): 6})


def test_an_encrypted_model_is_split_out_where_it_lies():
    locked = load(rewritten(files()["kl520.nef"], encryption_mode=2, kn_number=7))
    alone = load(combine([locked], pick=[9], renumber={9: 10}))
    assert alone.model(10).segments == locked.model(9).segments
    assert (alone.header.kn_number, alone.model().encrypted) == (7, True)


def test_too_many_models_for_the_firmware_warn():
    sources = [build_nef([legacy_model(model_id=number)]) for number in range(17)]
    with pytest.warns(km.KneronWarning, match="at most 16"):
        combine(sources)


def test_merging_kne_files_keeps_every_field_and_the_first_models_buffers():
    other = kne_bytes(kne_model(5, work_bytes=4096), kne_model(6, wt_ref_model_id=5))
    merged = load(combine([files()["kl730.nef"], other], renumber={5: 50}))
    fields = kne_fields(merged.all_models)
    assert [model.id for model in merged.models] == [401, 402, 50, 6]
    assert fields["models"][:2] == kne_fields(memoryview(files()["kl730.kne"]))["models"]
    assert fields["models"][3]["header"]["wt_ref_model_id"] == 50
    assert [info["len"] for info in fields["header"]["buffer_info"]] == [32, 32, 32]
    with pytest.raises(km.InputError, match="uses the weights of model 5"):
        combine([other], pick=[6])


def test_combine_takes_a_single_file(tmp_path):
    (path := tmp_path / "one.nef").write_bytes(build_nef([replace(legacy_model("KL520"), id=3)]))
    for source in (path, str(path), path.read_bytes(), load(path)):
        assert load(combine(source, renumber={3: 4})).model().id == 4


@pytest.mark.parametrize(
    ("choices", "message"),
    [
        ({"pick": 3}, "a list of model ids"),
        ({"pick": ["3"]}, "no model '3'"),
        ({"pick": [3, 3]}, "picked twice"),
        ({"renumber": {3: "4"}}, "must be from 0 .* not '4'"),
        ({"renumber": {3: 4.0}}, "must be from 0 .* not 4.0"),
    ],
)
def test_combine_explains_wrong_choices(choices, message):
    with pytest.raises(km.InputError, match=message):
        combine([build_nef([replace(legacy_model("KL520"), id=3)])], **choices)


def placed_kne(model_id, *buffers):
    infos = [
        {"buffer": n, "start_addr": at, "len": size} for n, (at, size) in enumerate(buffers, 1)
    ]
    return kne_bytes(kne_model(model_id, buffer_info=infos))


def test_merged_buffers_do_not_overlap_and_ones_that_do_are_found():
    first = placed_kne(1, (0x100, 64), (0x140, 32), (0x160, 32))
    second = placed_kne(2, (0x100, 32), (0x120, 96), (0x180, 32))
    merged = load(combine([first, second]))
    assert merged.buffers == load(first).buffers
    assert check(merged) == []
    broken = placed_kne(1, (0x100, 64), (0x120, 96), (0x180, 32))
    assert [finding.message for finding in check(load(broken))] == [
        "in the file's header, the input buffer overlaps the output buffer",
        "the input buffer overlaps the output buffer",
    ]
    assert [each.change for each in diff(first, broken) if each.subject == "file"] == [
        "output buffer 32 bytes at 0x140 -> 96 bytes at 0x120",
        "work buffer 32 bytes at 0x160 -> 32 bytes at 0x180",
    ]


def test_a_merge_equals_the_vendors_but_for_keeping_the_labels(corpus):
    folder = corpus / "kl730_faces"
    ours = load(combine([folder / "blazeface.nef", folder / "pfld.nef"]))
    vendors = load(folder / "blazeface_pfld.nef")
    assert kne_fields(ours.all_models) == kne_fields(vendors.all_models)
    assert [each.change for each in diff(ours, vendors)] == [
        "name '20009' -> ''",
        "version text '0001' -> ''",
        "name '20010' -> ''",
        "version text '0001' -> ''",
    ]
