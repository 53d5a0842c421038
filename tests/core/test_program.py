import pytest

from kneron_mdl.core.container import Container
from kneron_mdl.core.errors import FormatError, InputError, UnsupportedError
from kneron_mdl.core.operator_codes import operator_code
from kneron_mdl.core.program import Memory, StoredProgram
from kneron_mdl.core.scheduler import Npu, Scheduler


class EchoNpu(Npu):
    """Copies the first input byte to the first output byte, at the very end of a run."""

    def start(self, request):
        self.request = request

    def resume(self, request):
        pass

    def wait(self, timeout_ms):
        program = self.request.program
        byte = program.memory.read(program.input_address(self.request), 1)
        program.memory.write(program.outputs[0].address, byte)
        return True


def scheduled(path, spare=False, memory_bytes=4096, routines=None):
    session = Container(path.read_bytes()).open()
    start = session.segment(1)[0]
    memory = Memory(bytearray(memory_bytes), start)
    program = StoredProgram(session, memory, start + 3072 if spare else None, routines)
    scheduler = Scheduler(EchoNpu())
    scheduler.add_model(1, program)
    return scheduler, program


def picture(program, value=0):
    return [bytes([value]) * program.inputs[0].size_bytes()]


@pytest.mark.parametrize("spare", [False, True])
def test_a_waiting_input_never_overwrites_the_running_one(own_files, spare):
    scheduler, program = scheduled(own_files["kl520.nef"], spare)
    requests = [scheduler.submit(1, picture(program, value)) for value in (1, 2, 3)]
    scheduler.step()
    assert program.memory.buffer[3072] == (2 if spare else 0)
    scheduler.run()
    assert [request.result()[0][0] for request in requests] == [1, 2, 3]


def test_constants_are_in_place_when_the_users_routines_run(own_files):
    calls = []

    def routine(memory, inputs, outputs, options):
        constant = program.session.tensor(program.session.items(3)[0])
        assert memory.read(constant.address, 320) == bytes(range(160)) * 2
        calls.append((inputs[0].name, outputs[0].name, options.get("ceil_mode")))

    routines = {operator_code(name): routine for name in ("Mul", "MaxPool", "LeakyRelu")}
    scheduler, program = scheduled(own_files["kl720_flatbuffers.nef"], routines=routines)
    scheduler.run(scheduler.submit(1, picture(program)))
    assert calls == [("a", "b", None), ("a", "b", 1), ("a", "b", None)]


def test_faults_name_their_cause(own_files):
    scheduler, program = scheduled(own_files["kl720_flatbuffers.nef"])
    with pytest.raises(InputError, match=r"inputs of \[64\] bytes, not \[3\]"):
        scheduler.run(scheduler.submit(1, [b"abc"]))
    with pytest.raises(UnsupportedError, match="knot 0"):
        scheduler.run(scheduler.submit(1, picture(program)))
    scheduler, program = scheduled(own_files["kl520.nef"], memory_bytes=200)
    with pytest.raises(FormatError, match="outside the NPU's memory"):
        scheduler.run(scheduler.submit(1, picture(program)))
