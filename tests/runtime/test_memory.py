import subprocess
import sys

import numpy as np
import pytest

import kneron_mdl as km
from kneron_mdl import compiler
from kneron_mdl.compiler.targets import kl520 as codegen
from kneron_mdl.runtime import Memory
from tests.runtime.networks import SHAPE, assert_same, compiled, plain, samples


def test_an_array_is_used_in_place(session, x):
    array = np.zeros(SHAPE, np.float32)
    session.run(Memory(x), out={0: Memory(array)})
    assert_same([array], session.run(x)[:1])


def test_a_file_is_mapped_at_any_offset(session, x, tmp_path):
    (path := tmp_path / "tensors").write_bytes(bytes(12) + x.tobytes() + bytes(x.nbytes))
    with path.open("r+b") as file:
        source = Memory.from_fd(file.fileno(), SHAPE, offset=12, writable=False)
        target = Memory.from_fd(file.fileno(), SHAPE, offset=12 + x.nbytes)
        with pytest.raises(km.InputError, match="cannot map"):
            Memory.from_fd(file.fileno(), SHAPE, offset=13 + x.nbytes)
    session.run(source, out={0: target})
    assert path.read_bytes()[-x.nbytes :] == session.run(x)[0].tobytes()
    with pytest.raises(km.InputError, match="writable"):
        session.run(x, out={0: source})


def test_shared_memory_reaches_another_process(session, x):
    script = f"""
import sys
from kneron_mdl.runtime import Memory
with Memory.attach(sys.argv[1], {SHAPE}) as memory:
    memory.array[...] *= 2
"""
    with Memory.shared(SHAPE) as memory:
        session.run(x, out={0: memory})
        child = subprocess.run([sys.executable, "-c", script, memory.name], capture_output=True)
        assert (child.returncode, child.stderr) == (0, b"")
        view = Memory.attach(memory.name, SHAPE).array
        with pytest.raises(km.InputError, match="bytes, not"):
            Memory.attach(memory.name, (1 << 20,))
    assert_same([view], [2 * session.run(x)[0]])
    with pytest.raises(km.StateError, match="closed"):
        session.run(memory)
    with pytest.raises(km.InputError, match="cannot attach"):
        Memory.attach(memory.name, SHAPE)


def test_roles_that_differ_in_fixed_point_meet_in_float(session):
    batch = samples(2)
    memory = Memory.for_roles(session.outputs[0], session.inputs[0], shape=batch.shape)
    assert memory.array.dtype == np.float32
    session.run(batch, out={0: memory})
    assert_same(session.run(memory), session.run(session.run(batch)[0]))


def test_roles_that_agree_pass_the_stored_integers(session, x):
    fixed = compiler.quantize_graph(compiler.import_model(plain()), list(samples()))
    fixed.values["map"] = fixed.values["x"]
    with km.Session(codegen.generate({1: fixed}).nef) as first:
        memory = Memory.for_roles(first.outputs[0], session.inputs[0])
        assert first.run(x, out={0: memory})[0] is memory.array
        assert memory.array.dtype == np.int8
        wanted = first.run(x)[0]
    assert_same(session.run(memory), session.run(wanted))
    memory.copy_to(real := Memory(np.zeros(SHAPE, np.float32)))
    assert_same([real.array], [wanted])
    with pytest.raises(km.InputError, match="another fixed point"):
        km.Session(compiled()).run(x, out={0: memory})


@pytest.mark.parametrize("make", [
    lambda s: Memory([1.0]),
    lambda s: Memory.for_roles(),
    lambda s: Memory.for_roles(*s.outputs),
    lambda s: Memory.for_roles(s.inputs[0], shape=(1 << 40, *SHAPE[1:])),
    lambda s: Memory.shared((0,)),
    lambda s: Memory.shared((1,), object),
    lambda s: Memory.from_fd(-5, (1,)),
    lambda s: Memory.from_fd(-1, (1,)),
    lambda s: Memory(np.zeros(2)).copy_to(Memory(np.zeros(3))),
])  # fmt: skip
def test_impossible_memory_is_refused(session, make):
    with pytest.raises(km.InputError):
        make(session)


def test_memory_is_copied_into_an_array(session, x):
    Memory(x).copy_to(array := np.empty_like(x))
    assert_same([array], [x])
    with pytest.raises(km.InputError, match="a shape is a sequence"):
        Memory.for_roles(session.inputs[0], shape=3)
