"""A coverage-guided fuzz target: `python -m tests.parser.fuzz CORPUS_DIR -max_total_time=600`.

It needs `pip install atheris`. The hypothesis tests call `exercise` too.
"""

import json
import random
import sys
import warnings
from contextlib import suppress
from pathlib import Path


def exercise(data):
    """Do everything that reads a file's description. Only the project's errors may come of it."""
    from kneron_mdl import parser
    from kneron_mdl.analysis.differences import diff
    from kneron_mdl.analysis.inspection import describe, stored_fields
    from kneron_mdl.analysis.validation import validate
    from kneron_mdl.core.errors import Error
    from kneron_mdl.reports.inspection.page import render_page

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            nef = parser.load(data, verify=False)
        except Error:
            return
        validate(nef)
        description = describe(nef, layers=True)
        json.dumps([description, stored_fields(nef)], allow_nan=False)
        render_page("file", nef, description).encode()
        diff(nef, nef)
        with suppress(Error):
            parser.combine([nef], renumber={nef.models[0].id: 77})


def mutate(data, max_size, seed):
    """Mostly change a few bytes in place: inserting one breaks every offset behind it."""
    import atheris

    rng = random.Random(seed)
    if len(data) < 16 or rng.random() < 0.1:
        return atheris.Mutate(data, max_size)
    size = rng.choice([2, 4, 4, 8])
    at = rng.randrange(0, len(data) - size, 2)
    patch = atheris.Mutate(data[at : at + size], size)
    return data[:at] + patch + data[at + len(patch) :]


def main():
    import atheris

    with atheris.instrument_imports(include=["kneron_mdl"]):
        from tests.parser.samples import compiled, files

        seeds = files() | {"compiled.nef": compiled()}
        for data in seeds.values():
            exercise(data)  # imports the rest while the instrumenting is on
    corpus = Path(sys.argv[1])
    corpus.mkdir(parents=True, exist_ok=True)
    for name, data in seeds.items():
        (corpus / name).write_bytes(data)
    atheris.Setup([*sys.argv, "-timeout=60", "-rss_limit_mb=500"], exercise, custom_mutator=mutate)
    atheris.Fuzz()


if __name__ == "__main__":
    main()
