"""Bad handles, bad indices and damaged files."""

import inspect
import struct

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kneron_mdl.core import flatbuffer, kne_schema
from kneron_mdl.core import mdl_parser as mp
from kneron_mdl.core.container import Container
from tests.core import files
from tests.core.portable import damage

FUNCTIONS = {name: f for name, f in vars(mp).items() if name.startswith("mdl_parse_")}
STATUSES = ("ency_mode", "ency_key", "fmt", "shape", "cell", "params", "weights")


def failure_value(name):
    if name.endswith(("hdl", "node", "info", "get_tensor")):
        return None
    return -1 if name.endswith(STATUSES) else 0


def call(function, session, hdl, index):
    named = {"session": session, "hdl": hdl}
    return function(*(named.get(name, index) for name in inspect.signature(function).parameters))


def every_handle(session):
    nodes = [mp.mdl_parse_get_node(session, kind) for kind in range(mp.TOTAL_MDL_NODES)]
    cpu = nodes[mp.MDL_CPU_NODE]
    parameters = mp.mdl_parse_get_cpu_operator_info(cpu, 0)[0]
    return nodes + [mp.mdl_parse_get_inputs_tensor_hdl(nodes[0]), parameters]


@pytest.fixture(params=[("kl520.nef", 0), ("kl720_flatbuffers.nef", 0), ("kl730.nef", 1)])
def session(request, own_files):
    name, position = request.param
    return Container(own_files[name].read_bytes()).open(position)


@pytest.mark.parametrize("null", [None, -1, 0, "handle"])
def test_a_null_handle_fails(null):
    assert mp.mdl_parser_close(null) == -1
    assert mp.mdl_parser_open(null) is None
    for name, function in FUNCTIONS.items():
        assert call(function, null, null, 0) == failure_value(name), name


def test_closing_a_session_voids_its_handles(session):
    handles = every_handle(session)
    assert mp.mdl_parse_get_shape(handles[4], 0) != -1
    assert (mp.mdl_parser_close(session), mp.mdl_parser_close(session)) == (0, -1)
    for name, function in FUNCTIONS.items():
        for hdl in handles:
            assert call(function, session, hdl, 0) == failure_value(name), name


@pytest.mark.parametrize("index", [-1, 99, 2**40, None, 0.0])
def test_a_bad_index_fails(session, index):
    for name, function in FUNCTIONS.items():
        if set(inspect.signature(function).parameters) - {"session", "hdl"}:
            for hdl in every_handle(session):
                assert call(function, session, hdl, index) == failure_value(name), name


def test_opening_takes_a_setup_with_its_record_or_a_kne_with_a_position(own_files):
    container = Container(own_files["kl720_legacy.nef"].read_bytes())
    setup, record = bytes(container.segment(0, mp.MDL_SEG_SETUP)), bytes(container.record(0))
    assert mp.mdl_parse_get_seg_addr(mp.mdl_parser_open(setup, record), 1) == 0x80220000
    assert mp.mdl_parse_get_seg_addr(mp.mdl_parser_open(setup), 1) == 0
    for broken in ((setup, record[:-1]), (setup[:-4], record), (b"",), (bytes(64),), (1.5,)):
        assert mp.mdl_parser_open(*broken) is None
    kne = own_files["kl730.kne"].read_bytes()
    targets = [mp.mdl_parse_get_target_id(mp.mdl_parser_open(kne, model=k)) for k in (-1, 1, 2)]
    assert targets == [mp.DEFAULT_TGT, mp.KL730_TGT, mp.DEFAULT_TGT]
    assert mp.mdl_parser_open(own_files["kl520.nef"].read_bytes()) is None


def test_cores_that_share_their_children_are_not_walked_for_ever():
    core = {}
    for _ in range(14):
        core = {"exe_unit": [core] + [{}] * 9}
    stored = files.kne_fields()
    stored["models"][0]["cores"] = [core]
    data = bytearray(files.encode_kne(stored))
    table = flatbuffer.root(data, kne_schema.TABLES).get("models")[0].get("cores")[0]
    while children := table.get("exe_unit"):
        table = children[0]
        for at in range(children.start, children.end, 4):
            struct.pack_into("<I", data, at, table.start - at)
    assert mp.mdl_parse_get_node(mp.mdl_parser_open(data), mp.MDL_CPU_NODE) is None


@given(st.data())
def test_any_change_gives_answers_or_our_errors(own_files, data):
    content = bytearray(own_files[data.draw(st.sampled_from(list(own_files)))].read_bytes())
    changes = st.tuples(st.integers(0, len(content) - 1), st.integers(0, 255))
    for at, value in data.draw(st.lists(changes, max_size=8)):
        content[at] = value
    damage.question(content)
    if session := mp.mdl_parser_open(content):
        assert damage.answers(session)["close"] == 0


def test_damaged_files_fare_alike_on_both_pythons(micropython, own_files):
    paths = [path for name, path in own_files.items() if not name.endswith("setup.bin")]
    opened = int(micropython(damage.__file__, 60, *paths, heap="1m"))
    assert 0 < opened < 60 * len(paths)
    assert opened == damage.main(60, paths)


def test_a_whole_nef_is_not_taken_for_a_setup_bin(own_files, shared):
    paths = [*own_files.values(), *shared.glob("*/*/*.nef")]
    nefs = [path for path in paths if path.suffix == ".nef"]
    assert len(nefs) > 10
    assert [path.name for path in nefs if mp.mdl_parser_open(path.read_bytes())] == []


def test_a_file_that_can_no_longer_be_read_gives_failure_values(own_files):
    with own_files["kl520.nef"].open("rb") as file:
        node = mp.mdl_parse_get_node(Container(file).open(0), mp.MDL_OUT_NODE)
    assert mp.mdl_parse_get_shape(mp.mdl_parse_get_outputs_tensor_hdl(node), 0) == -1
