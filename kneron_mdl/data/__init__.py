"""Users' pictures, arrays, folders, labels and calibration samples."""

from typing import TYPE_CHECKING

from kneron_mdl._support.lazy import lazy_names

if TYPE_CHECKING:
    from kneron_mdl.data.arrays import read_array, write_array
    from kneron_mdl.data.class_names import read_labels
    from kneron_mdl.data.datasets import open_dataset
    from kneron_mdl.data.inputs import read_tensor
    from kneron_mdl.data.pictures import read_picture, write_picture

__all__ = [
    "open_dataset",
    "read_array",
    "read_labels",
    "read_picture",
    "read_tensor",
    "write_array",
    "write_picture",
]
__getattr__, __dir__ = lazy_names(
    __name__,
    {
        "arrays": "read_array write_array",
        "class_names": "read_labels",
        "datasets": "open_dataset",
        "inputs": "read_tensor",
        "pictures": "read_picture write_picture",
    },
)
