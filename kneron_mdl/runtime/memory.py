"""Memory that sessions read and write in place."""

import math
import mmap
import operator
import os
import stat
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from kneron_mdl import dram_formats
from kneron_mdl._support.arguments import whole_number
from kneron_mdl.core.errors import InputError, StateError
from kneron_mdl.parser.model import Tensor
from kneron_mdl.runtime.tensor_info import TensorInfo

MAX_BYTES = 1 << 36


class Memory:
    """One tensor's memory, usable wherever a session takes an array, as an input or in `out`.

    `Memory(array)` wraps an array without copying it.
    """

    name: str | None = None  # of shared memory, for `attach`
    fixed_point: Tensor | None = None  # set if the elements are this tensor's stored integers

    def __init__(self, array: np.ndarray) -> None:
        if not isinstance(array, np.ndarray):
            raise InputError(f"a Memory wraps a numpy array, not a {type(array).__name__}")
        self._array: np.ndarray | None = array
        self._release: Callable[[], None] | None = None

    @classmethod
    def from_fd(
        cls,
        fd: int,
        shape: Sequence[int],
        dtype: DTypeLike = "float32",
        offset: int = 0,
        writable: bool = True,
    ) -> "Memory":
        """Map a part of an open file. The descriptor may be closed afterwards."""
        size = _byte_count(shape, dtype)
        offset = whole_number(offset, "offset", least=0)
        skip = offset % mmap.ALLOCATIONGRANULARITY
        access = mmap.ACCESS_WRITE if writable else mmap.ACCESS_READ
        try:
            status = os.fstat(fd)  # mmap would take -1 for no file, and on Windows extend one
            if stat.S_ISREG(status.st_mode) and status.st_size < offset + size:
                raise ValueError("the file is too short")
            mapped = mmap.mmap(fd, skip + size, access=access, offset=offset - skip)
        except (OSError, ValueError, TypeError, OverflowError) as error:
            raise InputError(
                f"cannot map {size} bytes at offset {offset} of descriptor {fd!r}: {error}"
            ) from error
        return cls(np.frombuffer(mapped, dtype, offset=skip).reshape(shape))

    @classmethod
    def shared(
        cls, shape: Sequence[int], dtype: DTypeLike = "float32", name: str | None = None
    ) -> "Memory":
        """New zeroed memory that other processes can `attach` by its `name`, until it is closed."""
        return cls._of_block(_Block(name, shape, dtype, create=True))

    @classmethod
    def attach(cls, name: str, shape: Sequence[int], dtype: DTypeLike = "float32") -> "Memory":
        """The memory that `shared` made, in this process or another."""
        return cls._of_block(_Block(name, shape, dtype, create=False))

    @classmethod
    def for_roles(cls, *roles: TensorInfo, shape: Sequence[int] | None = None) -> "Memory":
        """Memory that suits each of these inputs and outputs. `shape` settles a batch size.

        Where all store their values alike, it holds the chip's integers and nothing is converted.
        """
        if not roles or not all(isinstance(role, TensorInfo) for role in roles):
            raise InputError(
                "a role is an entry of a session's inputs or outputs; give at least one"
            )
        if len({role.dtype for role in roles}) > 1:
            raise InputError(f"the roles differ in type: {', '.join(r.dtype for r in roles)}")
        stored = roles[0].stored
        is_raw = all(stores_alike(stored, role.stored) and not role.transposed for role in roles)
        dtype = (is_raw and roles[0].raw_dtype) or roles[0].dtype
        shape = _common_shape(roles, shape)
        _byte_count(shape, dtype)
        memory = cls(np.zeros(shape, dtype))
        memory.fixed_point = stored if is_raw else None
        return memory

    @classmethod
    def _of_block(cls, block: "_Block") -> "Memory":
        memory = cls(np.asarray(block))
        memory.name, memory._release = block.name, block.release
        return memory

    @property
    def array(self) -> np.ndarray:
        """The elements themselves, not a copy."""
        if self._array is None:
            raise StateError("the memory is closed")
        return self._array

    def real(self) -> np.ndarray:
        """The values that the elements stand for."""
        if self.fixed_point is None:
            return self.array
        return dram_formats.dequantize(self.array, self.fixed_point)

    def copy_to(self, other: "Memory | np.ndarray") -> None:
        """Copy the values into memory of the same shape, converting to its fixed point."""
        other = other if isinstance(other, Memory) else Memory(other)
        values, target = self.real(), other.array
        if other.fixed_point is not None and values.dtype.kind == "f":
            values = dram_formats.quantize(values, other.fixed_point)
        if (values.shape, values.dtype) != (target.shape, target.dtype):
            raise InputError(
                f"cannot copy {values.dtype} {values.shape} into {target.dtype} {target.shape}"
            )
        if not target.flags.writeable:
            raise InputError("cannot copy into memory that is read-only")
        target[...] = values

    def close(self) -> None:
        """Let go of the memory. It stays mapped for as long as any view of `array` lives."""
        release, self._release, self._array = self._release, None, None
        if release is not None:
            release()

    def __enter__(self) -> "Memory":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def stores_alike(a: Tensor | None, b: Tensor | None) -> bool:
    """Whether the same integers stand for the same values in both."""
    if a is None or b is None:
        return False
    return a is b or (
        dram_formats.stored_dtype(a) == dram_formats.stored_dtype(b)
        and np.array_equal(dram_formats.factor(a), dram_formats.factor(b))
    )


class _Block:
    """Shared memory as the base of an array, which so keeps it mapped."""

    def __init__(
        self, name: str | None, shape: Sequence[int], dtype: DTypeLike, create: bool
    ) -> None:
        from multiprocessing.shared_memory import SharedMemory

        size = _byte_count(shape, dtype)
        try:
            block: Any = SharedMemory(name, create, size)
        except (OSError, ValueError, TypeError) as error:
            verb = "create" if create else "attach"
            raise InputError(f"cannot {verb} the shared memory {name!r}: {error}") from error
        self._block, self.name, self._created = block, block.name, create
        if not create:
            self._track(False)  # or Python would remove it when this process ends
        if self._block.size < size:
            raise InputError(f"shared memory {name!r} has {self._block.size} bytes, not {size}")
        view = np.frombuffer(self._block.buf, np.dtype(dtype), math.prod(shape)).reshape(shape)
        self.__array_interface__ = view.__array_interface__

    def release(self) -> None:
        if self._created:
            self._track(True)  # an `attach` may have used the same tracker
            with suppress(FileNotFoundError):
                self._block.unlink()

    def _track(self, tracked: bool) -> None:
        if sys.platform != "win32":
            from multiprocessing.resource_tracker import register, unregister

            (register if tracked else unregister)("/" + self.name, "shared_memory")


def _sizes(shape: Sequence[int]) -> tuple[int, ...]:
    try:
        return tuple(map(operator.index, shape))
    except TypeError:
        raise InputError(f"a shape is a sequence of whole numbers, not {shape!r}") from None


def _byte_count(shape: Sequence[int], dtype: DTypeLike) -> int:
    sizes = _sizes(shape)
    try:
        element = np.dtype(dtype)
    except TypeError as error:
        raise InputError(f"{dtype!r} is not a numpy type") from error
    if element.kind not in "biuf" or min(sizes, default=1) < 1:
        raise InputError(f"memory holds numbers in dimensions from 1, not {element} {sizes}")
    count = math.prod(sizes) * element.itemsize
    if count > MAX_BYTES:
        raise InputError(f"{element} {sizes} takes {count} bytes; the limit is {MAX_BYTES}")
    return count


def _common_shape(roles: Sequence[TensorInfo], given: Sequence[int] | None) -> tuple[int, ...]:
    shapes = [role.shape for role in roles]
    if given is not None:
        batched = [(-1, *shape[1:]) if shape[:1] == (1,) else shape for shape in shapes]
        shapes = [*batched, _sizes(given)]
    known = [set(sizes) - {-1} for sizes in zip(*shapes, strict=False)]
    if len(set(map(len, shapes))) > 1 or any(len(sizes) > 1 for sizes in known):
        raise InputError(f"the roles differ in shape: {', '.join(map(str, shapes))}")
    if not all(known):
        raise InputError(f"the shape {shapes[0]} has unknown dimensions; give `shape`")
    return tuple(sizes.pop() for sizes in known)
