"""Rules S and Q: how a stream begins and ends, which registers it writes, and its queues."""

from collections.abc import Iterator, Sequence
from functools import cache

from kneron_mdl.npu_sim.isa import Command, InstructionSet, instruction_set, words
from kneron_mdl.npu_sim.kl720.lint.steps import Step, Verdicts, is_barrier
from kneron_mdl.npu_sim.kl720.sizes import GROUP
from kneron_mdl.npu_sim.steps import ENTRY, ceil_div
from kneron_mdl.parser.model import Model

_END = 0x81
_LONGEST_LOOP = 2048  # bytes
_FIRST_IMAGE_REGISTER = "CC0"  # this and all later ones are the firmware's
_CONV = "IROW FMAP0 FMAP1 FMAP2 FMCROP FMOUT NZPAD NEXT0 NEXT1 NEXT2 ZPAD CONV PCONV"
_PFUNC = "PFUNC PIROW PFMAP0 PFMAP1 PFMAP2 PFMCROP PFMOUT PZPAD NZPAD PNEXT0 PNEXT1 PNEXT2"
_STAGES = {"trim": "TRIM", "gap": "GAP", "relu": "RELU"}


def check(model: Model, steps: Sequence[Step], verdicts: Verdicts) -> None:
    """Note what breaks the rules S1 to S5 and Q1 to Q5."""
    isa = instruction_set(model.target)
    written = _check_words(isa, model, verdicts)
    _check_start(steps, verdicts)
    _check_end(steps, verdicts)
    for step in steps:
        for command, names in _registers_in_use(step):
            unwritten = _first_unwritten(isa, names, written, command.offset)
            verdicts.require(not unwritten, "S4", command, f"{unwritten} was never written")
        _check_parts(step, verdicts)
        _check_following(step, verdicts)


def _check_words(isa: InstructionSet, model: Model, verdicts: Verdicts) -> dict[int, int]:
    """Returns the offset at which each register half is first written."""
    written: dict[int, int] = {}
    queues: set[int] = set()  # of the writes since the last command
    loop_start = 0
    decode_command = cache(isa.decode_command)

    @cache
    def write(word: int) -> tuple[int, int]:
        fields = isa.write.unpack(word)
        verdicts.require(_is_proper(isa, word), "S3", None, "it writes bits that no model may")
        return fields["half"], fields["queue"]

    for index, word in enumerate(words(model.commands)):
        if isa.is_write(word):
            half, queue = write(word)
            written.setdefault(half, 4 * index)
            if index:  # the first word, which sets MACRO, has no command of its own
                queues.add(queue)
            continue
        for name, arguments in filter(None, map(decode_command, (word & 0xFFFF, word >> 16))):
            if name == "DO":
                loop_start = 4 * index + 4
            elif name == "LOOP":
                short = 4 * index - loop_start <= _LONGEST_LOOP
                verdicts.require(short, "S5", None, f"a loop is over {_LONGEST_LOOP} bytes long")
            elif name == "SYNC":
                queues.clear()
            elif name != "NOP":
                problem = f"a register is written on another queue than the {name} after it"
                verdicts.require(queues <= {arguments["queue"]}, "Q1", None, problem)
                queues.clear()
    return written


def _is_proper(isa: InstructionSet, word: int) -> bool:
    fields = isa.decode_write(word)
    if fields is None:
        return False
    number, high = divmod(fields["half"], 2)
    register = isa.registers[number]
    firmwares = "base" in register.spans or number >= isa.numbers[_FIRST_IMAGE_REGISTER]
    has_field = register.mask >> 16 * high & 0xFFFF
    return bool(has_field) and not firmwares and register.owner != "DMAFT"


def _check_start(steps: Sequence[Step], verdicts: Verdicts) -> None:
    before, after = steps[0].commands, steps[1].commands if steps[1:] else []
    only_table = all(x.name == "GETW" and x["GETW.decompress"] for x in before)
    fetches = after and after[0].name == "GETW" and after[0]["MACRO.sd"]
    problem = "the stream does not start with MACRO.sd, a barrier and a GETW"
    verdicts.require(only_table and is_barrier(steps[0].closer) and fetches, "S1", None, problem)


def _check_end(steps: Sequence[Step], verdicts: Verdicts) -> None:
    interrupts = [command for step in steps for command in step.named("INTR")]
    last = steps[-2].commands[-1:] if steps[1:] else []
    stored = last and last[0].name == "WDMA" and last[0].arguments["back"]
    ends = interrupts == steps[-1].commands and is_barrier(steps[-1].opener)
    sole = [dict(x.arguments) for x in interrupts] == [{"queue": 0, "code": _END}]
    problem = "the stream does not end with a WDMA that has `back`, a barrier and its only INTR"
    verdicts.require(stored and ends and sole, "S2", None, problem)


def _views(*names: str) -> str:
    return "".join(f" NMEM_{name}{number}" for name in names for number in range(3))


def _registers_in_use(step: Step) -> Iterator[tuple[Command, str]]:
    for conv in step.convs:
        stages = "".join(f" {name}" for stage, name in _STAGES.items() if conv.has_stage(stage))
        scratch = _views("PS") if conv.partial_sums else ""
        yield conv.command, _CONV + _views("FM", "ST") + stages + scratch
    for pfunc in step.pfuncs:
        yield pfunc.command, _PFUNC + _views("PI", "PO") + " POOL" * pfunc.pools
    for transfers, outside, inside in ((step.loads, "SRC", "DST"), (step.stores, "DST", "SRC")):
        for each in transfers:
            parts = (*(f"{outside}{number}" for number in range(4)), inside, "BLK0", "BLK1")
            names = " ".join(f"{each.unit}_{part}" for part in parts)
            yield each.command, names + _views(each.command.name)


@cache
def _halves(isa: InstructionSet, names: str) -> list[tuple[int, str]]:
    return [
        (2 * number + high, fields.owner)
        for number, fields in map(isa.register, names.split())
        for high in (0, 1)
        if fields.mask >> 16 * high & 0xFFFF
    ]


def _first_unwritten(isa: InstructionSet, names: str, written: dict[int, int], offset: int) -> str:
    return next((x for half, x in _halves(isa, names) if written.get(half, offset) >= offset), "")


def _check_parts(step: Step, verdicts: Verdicts) -> None:
    """A step is loads, a layer, a PFUNC, a store, and loads for later; each on its own queue."""
    places = {"GETW": 0, "RDMA": 1, "CONV": 2, "PFUNC": 3, "WDMA": 4}
    queues = {"GETW": (4,), "RDMA": (0, 2), "CONV": (2,), "WDMA": (1,)}
    queues["PFUNC"] = (3 if step.convs else 2,)
    work = [command for command in step.commands if command.name in places]
    for command in work:
        on_queue = command.arguments["queue"] in queues[command.name]
        verdicts.require(on_queue, "Q1", command, "it is on the wrong queue")
    if not work:
        return
    order = [5 if (x.name, x.arguments["queue"]) == ("RDMA", 0) else places[x.name] for x in work]
    layers = sum(not conv.command.arguments["inc"] for conv in step.convs)
    single = max(layers, len(step.pfuncs), len(step.stores)) <= 1
    closer = step.closer
    closed = is_barrier(closer) or (closer is not None and closer.arguments["abcd"])
    problem = "its step is not loads, one layer, one PFUNC and one WDMA, ended by a full SYNC"
    verdicts.require(order == sorted(order) and single and closed, "Q2", work[0], problem)
    for number, conv in enumerate(step.convs):
        flags = conv.command.arguments
        right = (flags["inc"], flags["last"]) == (number > 0, conv is step.convs[-1])
        resumes_first = conv.command["CONV.ch_resume"] and not flags["inc"]
        problem = "`inc` or `last` does not match its place in the layer"
        verdicts.require(right and not resumes_first, "Q5", conv.command, problem)
    for pfunc in step.pfuncs:
        verdicts.require(pfunc.command.arguments["last"], "Q5", pfunc.command, "it lacks `last`")


def _check_following(step: Step, verdicts: Verdicts) -> None:
    flags = ("after_conv", "after_pfunc", "after_wdma")
    followers = [x for x in step.commands if any(map(x.arguments.get, flags))]
    if followers:
        has_reset = step.opener is not None and step.opener.arguments["reset"]
        verdicts.require(has_reset, "Q3", followers[0], "the SYNC before its step lacks `reset`")
    if not step.is_known:
        return
    made, flag = None, None  # the latest result: its area, planes and rows
    if step.convs:
        conv = step.convs[-1]
        groups = ceil_div(conv.command["NEXT0.ch_end"] + 1, GROUP)
        made, flag = (conv.destination, groups, conv.result[0]), "after_conv"
    problem = "it does not follow the command before it, or reads other than that one's result"
    for pfunc in step.pfuncs:
        read = (pfunc.source, ceil_div(pfunc.channels, GROUP), pfunc.size[0])
        follows = [name for name in flags if pfunc.command.arguments.get(name)]
        verdicts.require(
            (made or read, follows) == (read, [flag] * bool(flag)), "Q4", pfunc.command, problem
        )
        made, flag = (pfunc.destination, pfunc.planes, pfunc.rows), "after_pfunc"
    for store in step.stores:
        follows = [name for name in flags if store.command.arguments.get(name)]
        read = (store.area, store.planes, store.lines)
        whole = store.length % ENTRY == 0
        verdicts.require((made, follows) == (read, [flag]) and whole, "Q4", store.command, problem)
