"""The files of `kneron-mdl demo`, as examples/train_demo.py writes them."""
