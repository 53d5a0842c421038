"""Print the heap in use after 500 requests and after 10,000 more: `long_run.py NEF`.

The requests go to an empty model or to a stored one with a knot. Some are cancelled, late,
refused or hung.
"""

import gc
import sys

from kneron_mdl.core.container import Container
from kneron_mdl.core.program import Memory, StoredProgram
from kneron_mdl.core.scheduler import Npu, Program, Scheduler


class IdleNpu(Npu):
    def start(self, request):
        self.hung = request.priority == 3

    def resume(self, request):
        pass

    def wait(self, timeout_ms):
        return not self.hung


def count(request):
    endings[request.error is None] += 1


def run(requests):
    for number in range(requests):
        data = [] if number % 11 == 0 else picture
        request = scheduler.submit(
            "empty" if number % 13 else "stored", data, number % 4, None if number % 7 else 0, count
        )
        if number % 3 == 0:
            scheduler.cancel(request)
        if number % 5 == 4:
            scheduler.run()
    gc.collect()
    return gc.mem_alloc()


with open(sys.argv[1], "rb") as file:
    session = Container(file).open()
    start = session.segment(1)[0]
    program = StoredProgram(session, Memory(bytearray(session.segment(4)[0] - start), start))
    picture = [bytes(program.inputs[0].size_bytes())]
    scheduler = Scheduler(IdleNpu(), hang_ms=0)
    scheduler.add_model("stored", program)
    scheduler.add_model("empty", Program())
    endings = [0, 0]
    before = run(500)
    print(before, run(10000), endings[0], endings[1])
