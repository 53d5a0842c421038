"""Run the test functions of the module named on the command line, printing each one's name."""

import sys

module = __import__(sys.argv[1], None, None, ("",))
for name in sorted(dir(module)):
    if name.startswith("test_"):
        getattr(module, name)()
        print(name)
