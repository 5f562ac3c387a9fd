"""Making arrays: DeviceArrays, and outputs of the same kind as an input."""

from __future__ import annotations

import math
import operator
import sys
from collections.abc import Sequence
from typing import Any, SupportsIndex

from . import _core

ITEM_SIZES = _core.element_sizes()


class DeviceArray(_core.DeviceMemory):
    """A C-contiguous array in device memory, from `Communicator.empty`.

    Every Communicator method takes it without staging. On the host engine, outside rehearsal,
    `numpy.asarray` and DLPack give a view of it; anywhere, `copy_from` and `to_numpy` copy.
    In a forked child its methods raise HcclError.

    Attributes:
        shape: A tuple of ints.
        dtype: The name of the element type, such as "float32".
    """

    __module__ = "hccl4py"

    def __init__(
        self,
        comm: _core.Communicator,
        shape: SupportsIndex | Sequence[SupportsIndex],
        dtype: object,
    ) -> None:
        lengths: Any = shape if hasattr(shape, "__iter__") else (shape,)
        self.shape = tuple(map(operator.index, lengths))
        if any(length < 0 for length in self.shape):
            raise ValueError(f"shape is {self.shape}, but no length can be negative")
        self.dtype = _name_of(dtype)
        super().__init__(comm, math.prod(self.shape), self.dtype, ITEM_SIZES[self.dtype])

    def copy_from(self, source: object) -> None:
        """Fill this array from a host array of the same type and number of elements.

        The copy does not wait for queued work. Raises TypeError or ValueError for any other source.
        """
        self._copy(source, to_device=True)

    def to_numpy(self) -> Any:
        """Return a copy as a NumPy array. It does not wait for queued work. Raises AclError."""
        import numpy

        copy = numpy.empty(self.shape, numpy_dtype(self.dtype))
        self._copy(copy, to_device=False)
        return copy

    def __array__(self, dtype: object = None, copy: bool | None = None) -> Any:
        import ctypes

        import numpy

        if _core.needs_device_memory():
            raise TypeError("host code cannot read device memory; use to_numpy() and copy_from()")
        memory: Any = (ctypes.c_char * self.nbytes).from_address(self.address)
        memory.owner = self
        view = numpy.ndarray(self.shape, numpy_dtype(self.dtype), memory)
        wanted: Any = dtype or view.dtype
        return view.astype(wanted, copy=bool(copy))

    def __dlpack__(self, **options: Any) -> Any:
        return self.__array__().__dlpack__(**options)

    def __dlpack_device__(self) -> Any:
        return self.__array__().__dlpack_device__()

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("a DeviceArray with no dimensions has no length")
        return self.shape[0]

    def __repr__(self) -> str:
        return f"<DeviceArray {self.dtype}{list(self.shape)} on device {self.device}>"


def numpy_dtype(name: str) -> str:
    """Return `name`, having imported ml_dtypes if NumPy needs that package for the type."""
    if name.startswith(("bfloat", "float8")):
        import ml_dtypes  # noqa: F401  (It teaches NumPy these names.)
    return name


def _name_of(dtype: Any) -> str:
    name = {int: "int64", float: "float64", complex: "complex128", bool: "bool"}.get(dtype)
    name = name or str(dtype).removeprefix("torch.")
    if name not in ITEM_SIZES and dtype is not None and (numpy := sys.modules.get("numpy")):
        name = str(numpy.dtype(dtype))
    if name not in ITEM_SIZES:
        raise TypeError(f"dtype is {dtype!r}, but must be one of {', '.join(ITEM_SIZES)}")
    return name


def shape_of(x: Any) -> tuple[int, ...]:
    """Return the shape of an array whose kind `allocate` can make, or raise TypeError."""
    if isinstance(x, memoryview):
        return (x.nbytes // x.itemsize,)
    if isinstance(x, bytes | bytearray) or hasattr(x, "typecode"):
        return (len(x),)
    numpy = sys.modules.get("numpy")
    has_numpy_type = numpy and isinstance(getattr(x, "dtype", None), numpy.dtype)
    if hasattr(x, "shape") and (
        has_numpy_type or isinstance(x, DeviceArray) or hasattr(x, "new_empty")
    ):
        return tuple(x.shape)
    raise TypeError(f"out is needed, since a new {type(x).__name__} cannot be made for the result")


def allocate(comm: _core.Communicator, x: Any, shape: tuple[int, ...]) -> object:
    """Return a new array of x's kind and type; a NumPy array for JAX's immutable arrays."""
    if isinstance(x, DeviceArray):
        return DeviceArray(comm, shape, x.dtype)
    if hasattr(x, "new_empty"):
        return x.new_empty(shape)
    if isinstance(x, bytes | bytearray):
        return bytearray(shape[0])
    if isinstance(x, memoryview):
        view: Any = memoryview(bytearray(max(shape[0], 1) * x.itemsize))
        return view.cast(x.format)[: shape[0]]
    if hasattr(x, "typecode"):
        return type(x)(x.typecode, bytes(shape[0] * x.itemsize))
    return sys.modules["numpy"].empty(shape, x.dtype)


def export_dlpack(array: Any, name: str) -> object:
    """Return a DLPack capsule for the array's own memory."""
    try:
        try:
            return array.__dlpack__(max_version=(1, 0), copy=False)
        except TypeError:  # A producer from before DLPack 1.0.
            return array.__dlpack__()
    except (BufferError, RuntimeError) as error:
        raise ValueError(f"{name} cannot be shared through DLPack: {error}") from None
