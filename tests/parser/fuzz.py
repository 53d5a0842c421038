"""A coverage-guided fuzz target: `python -m tests.parser.fuzz CORPUS_DIR -max_total_time=600`.

It needs `pip install atheris`. The hypothesis tests call `exercise` too.
"""

import json
import sys
import warnings
from contextlib import suppress
from pathlib import Path


def exercise(data):
    """Do everything that reads a file's description. Only the project's errors may come of it."""
    from kneron_mdl import parser
    from kneron_mdl.cli._inspection.page import render_page
    from kneron_mdl.core.errors import Error
    from kneron_mdl.runtime.differences import diff
    from kneron_mdl.runtime.inspection import describe
    from kneron_mdl.runtime.validation import validate

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            nef = parser.load(data, verify=False)
        except Error:
            return
        validate(nef)
        description = describe(nef, layers=True)
        json.dumps(description, allow_nan=False)
        render_page("file", nef, description).encode()
        diff(nef, nef)
        with suppress(Error):
            parser.combine([nef], renumber={nef.models[0].id: 77})


def main():
    import atheris

    folders = ["kneron_mdl.parser", "kneron_mdl.core", "kneron_mdl.runtime", "kneron_mdl.cli"]
    with atheris.instrument_imports(include=folders):
        from tests.parser.samples import files

        for data in files().values():
            exercise(data)  # imports the rest while the instrumenting is on
    corpus = Path(sys.argv[1])
    corpus.mkdir(parents=True, exist_ok=True)
    for name, data in files().items():
        (corpus / name).write_bytes(data)
    atheris.Setup([*sys.argv, "-timeout=10", "-rss_limit_mb=500"], exercise)
    atheris.Fuzz()


if __name__ == "__main__":
    main()
