"""What torch_npu does without torch's dispatcher; see src/sdk/torch_npu/stand_in.h."""

from __future__ import annotations

import ctypes
from typing import Any, ClassVar

import torch
import torch_npu

_Integers = ctypes.POINTER(ctypes.c_int64)
_TYPES = {
    **{0: torch.float32, 1: torch.float16, 11: torch.float64, 27: torch.bfloat16},
    **{2: torch.int8, 6: torch.int16, 3: torch.int32, 9: torch.int64, 12: torch.bool},
    **{4: torch.uint8, 7: torch.uint16, 8: torch.uint32, 10: torch.uint64},
    **{33: torch.complex32, 16: torch.complex64, 17: torch.complex128},
    **{35: torch.float8_e5m2, 36: torch.float8_e4m3fn, 37: torch.float8_e8m0fnu},
}


class _HostTensor(ctypes.Structure):
    _fields_: ClassVar = [
        ("data", ctypes.c_void_p),
        ("type", ctypes.c_int32),
        ("dimensions", ctypes.c_int32),
        ("shape", _Integers),
        ("strides", _Integers),
    ]

    def view(self) -> torch.Tensor:
        shape, strides = self.shape[: self.dimensions], self.strides[: self.dimensions]
        dtype = _TYPES[self.type]
        if not self.data:
            return torch.empty(shape, dtype=dtype, device="cpu")
        count = 1 + sum((length - 1) * step for length, step in zip(shape, strides, strict=True))
        memory = (ctypes.c_char * (count * dtype.itemsize)).from_address(self.data)
        return torch.frombuffer(memory, dtype=dtype).as_strided(shape, strides)


_Tensor = ctypes.POINTER(_HostTensor)


def _copy(out: Any, x: Any, padding: Any, count: int) -> bool:
    # constant_pad_nd copies even with no padding, so `out` may overlap `x`.
    out.contents.view().copy_(torch.constant_pad_nd(x.contents.view(), padding[:count]))
    return True


_COPY = ctypes.CFUNCTYPE(ctypes.c_bool, _Tensor, _Tensor, _Integers, ctypes.c_uint64)(_copy)


def install(runtime: ctypes.CDLL, operators: ctypes.CDLL) -> None:
    """Serve torch_npu's direct copies, and tell the race checker which polls are the program's."""
    operators.Hccl4pySetCopyFunction(_COPY)
    # torch_npu's watchdog thread has no Python thread state, unlike the program's threads.
    runtime.Hccl4pySetThreadTest(ctypes.pythonapi.PyGILState_GetThisThreadState)
    # Compiled operators would go round our kernels.
    torch.npu.set_compile_mode = torch_npu.npu.set_compile_mode = lambda jit_compile=False: None
