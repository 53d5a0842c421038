"""The KL630's command words and registers, as they differ from the KL730's."""

from kneron_mdl.core import kl730_instructions as larger

WRITE = (0xF0000000, 0xE0000000)
WRITE_FIELDS = larger.WRITE_FIELDS[1:]  # all halves fit into one page

WORD = larger.WORD
_REGISTER = (("queue", 27, 25), ("register", 24, 17))
WORD_COMMANDS = larger.WORD_COMMANDS[:2] + (
    ("LOAD", 0xC0000AA0, _REGISTER),
    ("ADD", 0xC0000012, _REGISTER),
    ("STORE", 0xC0000AA1, _REGISTER),
)
COMMANDS = larger.COMMANDS

WEIGHT_QUEUE = larger.WEIGHT_QUEUE
ON_WEIGHT_QUEUE = larger.ON_WEIGHT_QUEUE

REGISTERS = (
    larger.numbered(0x05, larger.MACRO)
    + larger.numbered(0x08, larger.datapath(cores=2, banks=3))
    + larger.numbered(0xA6, larger.SCRATCH)
)
