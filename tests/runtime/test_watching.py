import json

import numpy as np
import pytest

import kneron_mdl as km
from kneron_mdl import cpu_ops, npu_sim
from kneron_mdl.graph import evaluate
from kneron_mdl.runtime import Dump, MinMax, Profile, Trace
from tests.npu_sim import kl720_streams
from tests.runtime.networks import Net, assert_same, reference, samples, split


def test_a_dump_holds_every_tensor(session, tmp_path):
    q = np.random.default_rng(0).integers(-128, 128, session.inputs[0].shape, np.int8)
    with session.watch(dump := Dump()):
        outputs = session.run_raw(q)
    assert_same(outputs, session.run_raw(q))
    session.run_raw(-q)
    dump.save(tmp_path)
    files = json.loads((tmp_path / "index.json").read_text())["tensors"]
    wanted = evaluate(npu_sim.lift(session.model), [q], cpu_ops.run_operator)
    assert files.keys() == wanted.keys()
    assert_same([np.load(tmp_path / files[name]) for name in wanted], list(wanted.values()))


def test_names_from_a_model_stay_inside_the_folder(tmp_path, x):
    net = Net()
    model = net.model(net.node("Abs", "../y\n", net.node("Tanh", "/a/b", "x")))
    with km.Session(model, device="cpu") as session, session.watch(dump := Dump()):
        session.run(x)
    dump.save(tmp_path / "dump")
    assert len(list(tmp_path.rglob("*.npy"))) == len(list(tmp_path.glob("dump/*.npy"))) == 3


def test_ranges_cover_all_runs(tmp_path):
    batch = samples(4)
    with km.Session(split(), device="cpu") as session, session.watch(ranges := MinMax()):
        session.run(batch)
    (y,) = reference(split(), batch)
    ranges.save(tmp_path / "ranges.json")
    saved = json.loads((tmp_path / "ranges.json").read_text())["ranges"]
    assert saved.keys() == {"x", "first", "relu", "middle", "y"}
    assert saved["y"] == pytest.approx([y.min(), y.max()], abs=1e-5)
    assert saved["relu"][0] == 0


def test_a_profile_has_npu_layers_knots_and_host_operators(x):
    with km.Session(split(), calibration=samples()) as session, session.watch(profile := Profile()):
        session.run(x)
    assert [kind for _, kind, _ in profile.layers] == ["Conv", "Tanh", "Conv"]
    assert all(seconds > 0 for *_, seconds in profile.layers)
    assert "middle" in str(profile)
    model, _ = kl720_streams.with_knots()
    with km.Session(model) as session, session.watch(profile := Profile()):
        session.run([np.zeros(info.shape) for info in session.inputs])
    assert {"Mul", "Sub"} < {kind for _, kind, _ in profile.layers}


def test_a_trace_is_well_nested_trace_event_json(tmp_path, x):
    trace = Trace(layers=True)
    with km.Session(split(), calibration=samples()) as session, session.watch(trace):
        session.run(x)
        session.run_async(x).result(30)
    trace.save(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    names = [event["name"] for event in events if event["ph"] != "e"]
    assert [names.count(name) for name in ("run on sim", "region 2", "y")] == [2, 2, 2]
    ids = [sorted(event["id"] for event in events if event["ph"] == phase) for phase in "be"]
    assert ids[0] == ids[1]
    slices = [(e["tid"], e["ts"], e["ts"] + e["dur"]) for e in events if e["ph"] == "X"]
    for thread, start, end in slices:
        assert not any(t == thread and start < s < end - 0.01 < e - 0.02 for t, s, e in slices)


def test_watching_twice_is_refused(session):
    with session.watch(Trace()), pytest.raises(km.StateError), session.watch(Trace()):
        pass
