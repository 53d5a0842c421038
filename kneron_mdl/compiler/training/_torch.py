"""PyTorch, which the extra `train` installs."""

from typing import TYPE_CHECKING

from kneron_mdl._support.extras import require

if TYPE_CHECKING:
    import torch
else:
    torch = require("torch", "train")

__all__ = ["torch"]
