"""Importing the packages that only an extra installs."""

import importlib
from types import ModuleType

from kneron_mdl.core.errors import UnsupportedError


def require(module: str, extra: str) -> ModuleType:
    """Import `module`, or say which extra brings it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise UnsupportedError(
            f"this needs the package '{module}' ({error}); install it by running "
            f'pip install ".[{extra}]" in the kneron_mdl folder'
        ) from error
