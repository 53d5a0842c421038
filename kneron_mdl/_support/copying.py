"""`dataclasses.replace` for code that calls it thousands of times while a model opens."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from dataclasses import replace as replace
else:

    def replace(item: object, /, **changes: object) -> object:
        """A tenth of the time, for dataclasses without slots, `__post_init__` or cached values."""
        copy = object.__new__(type(item))
        vars(copy).update(vars(item), **changes)
        return copy
