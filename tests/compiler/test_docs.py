import re

from kneron_mdl.compiler.importing.operations import TRANSLATIONS
from kneron_mdl.compiler.importing.rules import RULES
from tests.docs.pages import section


def first_column(heading):
    cells = re.findall(r"^\|([^|]*)\|", section("compiling", heading), re.MULTILINE)
    return set(re.findall(r"`(\w+)`", " ".join(cells)))


def test_the_tables_list_what_the_code_has():
    assert first_column("ONNX") == RULES.keys()
    assert first_column("Operations") == TRANSLATIONS.keys()
