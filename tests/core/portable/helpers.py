from kneron_mdl.core.errors import DeviceError
from kneron_mdl.core.scheduler import Npu, Program, Scheduler


def raised(kind, function, *arguments):
    """The message of the error that a call must raise."""
    try:
        function(*arguments)
    except kind as error:
        return str(error)
    raise AssertionError("%r was not raised" % kind)


def ticks(seed):
    """Endless pseudo-random numbers, the same on both Pythons."""
    while True:
        seed = (seed * 1103515245 + 12345) % (1 << 31)
        yield seed >> 8


class Bench(Npu, Program):
    """An NPU, a model and a clock that a test controls. A request's data names its fault."""

    def __init__(self, knot_count=1, **options):
        self.knot_count = knot_count
        self.log = []
        self.now = 0
        self.stalled = False
        self.current = None
        self.scheduler = Scheduler(self, clock=lambda: self.now, **options)
        self.scheduler.add_model(1, self)

    def note(self, event, request):
        self.log.append(event + " " + request.data)
        if request.data == "bad " + event:
            raise DeviceError(request.data)

    def events(self, event):
        return [line[len(event) + 1 :] for line in self.log if line.startswith(event + " ")]

    def load(self, request):
        self.note("load", request)

    def place_constants(self, request):
        self.note("constants", request)

    def start(self, request):
        self.current = request
        self.note("start", request)

    def resume(self, request):
        self.note("resume", request)

    def wait(self, timeout_ms):
        if self.stalled or self.current.data == "hang":
            self.now += timeout_ms
            return False
        self.note("wait", self.current)
        return True

    def reset(self):
        self.log.append("reset")

    def run_knot(self, request, index):
        self.note("knot", request)

    def read(self, request):
        self.note("read", request)
        return request.data.upper()


class BlockDevice:
    def __init__(self, data, block_bytes=64):
        self.data = bytes(data) + b"\xff" * (-len(data) % block_bytes)
        self.block_bytes = block_bytes
        self.blocks_read = 0
        self.status = None

    def ioctl(self, operation, argument):
        return len(self.data) // self.block_bytes if operation == 4 else self.block_bytes

    def readblocks(self, number, buffer):
        self.blocks_read += 1
        buffer[:] = self.data[number * self.block_bytes : (number + 1) * self.block_bytes]
        return self.status
