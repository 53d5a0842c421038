import re

import onnx
import pytest
from PIL import Image

from kneron_mdl.compiler.importing.operations import TRANSLATIONS
from kneron_mdl.compiler.importing.rules import RULES
from tests.compiler.networks import classifier
from tests.docs.pages import examples, section


def first_column(heading):
    cells = re.findall(r"^\|([^|]*)\|", section("compiling", heading), re.MULTILINE)
    return set(re.findall(r"`(\w+)`", " ".join(cells)))


def test_the_tables_list_what_the_code_has():
    assert first_column("ONNX") == RULES.keys()
    assert first_column("Operations") == TRANSLATIONS.keys()


@pytest.mark.parametrize("name", ["From Python", "Building a model in Python"])
def test_the_examples_write_a_nef(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(classifier().model(), "model.onnx")
    (tmp_path / "pictures").mkdir()
    Image.radial_gradient("L").save("pictures/a.png")
    (example,) = examples("compiling", name)
    exec(example, {})
    assert list(tmp_path.glob("*.nef"))
