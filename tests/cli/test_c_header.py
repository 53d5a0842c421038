"""`inspect --header`, judged by a C compiler."""

import subprocess

import numpy as np
import pytest

import kneron_mdl as km
from kneron_mdl import parser
from kneron_mdl.reports.c_header import c_header
from tests.parser.samples import legacy_model

STRICT = "-std=c99", "-Wall", "-Wextra", "-Werror", "-pedantic"


@pytest.fixture
def printed(program, tmp_path):
    """What a C program prints that includes the header `name`."""

    def run(name, statements):
        source = f'#include <stdio.h>\n#include "{name}"\nint main(void) {{ {statements} }}\n'
        (tmp_path / "main.c").write_text(source)
        subprocess.run([program("cc"), *STRICT, "main.c", "-o", "main"], cwd=tmp_path, check=True)
        return subprocess.check_output(tmp_path / "main", text=True)

    return run


def test_a_c_program_gets_the_files_numbers(kneron, printed, tmp_path):
    path = tmp_path / "two.nef"
    path.write_bytes(parser.build_nef([legacy_model(model_id=3), legacy_model(model_id=40)]))
    kneron("inspect", path, "--header", tmp_path / "2 nets.h")
    stem = "NEF_2_NETS_MODEL_40"
    shown = printed(
        "2 nets.h",
        f"unsigned ids[] = NEF_2_NETS_MODEL_IDS; int shape[] = {stem}_OUTPUT_0_SHAPE;"
        f'printf("%u %d %u %u %d %g", ids[1], shape[3], {stem}_OUTPUT_1_ADDRESS,'
        f"{stem}_WEIGHTS_SEGMENT_ADDRESS, {stem}_OUTPUT_1_RADIX, {stem}_OUTPUT_1_SCALE);",
    )
    model = km.load(path).model(40)
    assert shown == f"40 10 {model.outputs[1].address} {model.segments['weights'].address} -1 0.875"


@pytest.mark.parametrize("file", ["kl720_fdfr/models_720.nef", "kl730_faces/blazeface_pfld.nef"])
def test_a_real_files_names_and_scales_survive(corpus, printed, tmp_path, file):
    nef = km.load(corpus / file)
    (tmp_path / "net.h").write_text(c_header("net", nef))
    tensor, stem = nef.models[-1].outputs[0], f"NET_MODEL_{nef.models[-1].id}_OUTPUT_0"
    scales = f"{stem}_SCALES" if len(tensor.scale) > 1 else f"{{{stem}_SCALE}}"
    shown = printed("net.h", f'float s[] = {scales}; printf("%.9g %s", s[0], {stem}_NAME);')
    scale, name = shown.split(" ", 1)
    assert (np.float32(scale), name) == (np.float32(tensor.scale[0]), tensor.name)


def test_a_name_stays_text(printed, tmp_path):
    nef, name = km.load(parser.build_nef([legacy_model()])), '*/ "??/\\\n#error é1'
    object.__setattr__(nef.models[0].inputs[0], "name", name)
    (tmp_path / "net.h").write_text(c_header("net", nef))
    assert printed("net.h", 'printf("%s", NET_MODEL_1_INPUT_0_NAME);') == name
