from kneron_mdl.compiler.operator_tables import operator_tables


def test_every_rule_says_what_it_does_and_the_examples_come_from_check():
    onnx_part, _, rest = operator_tables().partition("## What rewrites aim for")
    assert "| `ConvTranspose` | Zeros between" in onnx_part
    assert "|  |" not in onnx_part
    assert "| Nearest upsampling | `knot`: the firmware's upsampling" in rest
    assert "| Softmax | `host`: neither" in rest
