"""CPU knots and host operators, and the registry for custom ones."""

import lazy_loader

# The names stand in __init__.pyi, and load on first use.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
