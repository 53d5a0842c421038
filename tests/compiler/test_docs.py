import re

import onnx
import pytest
from PIL import Image

from kneron_mdl.compiler.importing.network import RULES
from kneron_mdl.compiler.importing.operations import TRANSLATIONS
from tests.compiler.networks import classifier
from tests.conftest import ROOT


def page(name):
    return (ROOT / "docs" / f"{name}.md").read_text(encoding="utf-8")


def first_column(name, heading):
    section = page(name).split(f"## {heading}\n")[1].split("\n## ")[0]
    cells = re.findall(r"^\|([^|]*)\|", section, re.MULTILINE)
    return set(re.findall(r"`(\w+)`", " ".join(cells)))


def test_the_tables_list_what_the_code_has():
    assert first_column("operators", "ONNX") == RULES.keys()
    assert first_column("builder", "Operations") == TRANSLATIONS.keys()


@pytest.mark.parametrize("name", ["compiling", "builder"])
def test_the_examples_write_a_nef(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(classifier().model(), "model.onnx")
    (tmp_path / "pictures").mkdir()
    Image.radial_gradient("L").save("pictures/a.png")
    (example,) = re.findall(r"```python\n(.*?)```", page(name), re.DOTALL)
    exec(example, {})
    assert list(tmp_path.glob("*.nef"))
