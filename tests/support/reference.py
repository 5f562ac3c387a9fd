"""What each operator should give, in NumPy, from the documented rules alone."""

import functools

import ml_dtypes
import numpy as np

# By HcclDataType's value. The types that only move are bytes here.
NUMBERS = {
    0: np.int8,
    1: np.int16,
    2: np.int32,
    3: np.float16,
    4: np.float32,
    5: np.int64,
    6: np.uint64,
    7: np.uint8,
    8: np.uint16,
    9: np.uint32,
    10: np.float64,
    11: ml_dtypes.bfloat16,
}
DTYPES = {
    code: np.dtype(kind)
    for code, kind in {**NUMBERS, 12: "V16", **dict.fromkeys(range(14, 18), "V1")}.items()
}
OPS = ("sum", "prod", "max", "min")


def is_float(dtype):
    return dtype.kind == "f" or dtype == ml_dtypes.bfloat16


def data(dtype, count, *seed):
    """Return values that differ by seed and position, and whose sums depend on their order."""
    dtype = np.dtype(dtype)
    random = np.random.default_rng(seed)
    period = min(count, 4099)
    if is_float(dtype):
        values = (random.standard_normal(period) * 2.0 ** random.integers(-3, 4, period)).astype(
            dtype
        )
        if period > 40:
            special = [
                np.nan,
                np.inf,
                -np.inf,
                0.0,
                -0.0,
                ml_dtypes.finfo(dtype).smallest_subnormal,
            ]
            values[random.integers(0, 40, 18)] = np.array(special * 3, dtype)
    else:
        values = np.frombuffer(random.bytes(period * dtype.itemsize), dtype)
    return np.resize(values, count)


def _extreme(choose, wants_negative_zero, a, b):
    chosen = choose(a, b)
    if a.dtype.kind == "f":
        ties = a == b
        chosen[ties] = np.where(np.signbit(a[ties]) == wants_negative_zero, a[ties], b[ties])
    return chosen


def reduce(op, arrays):
    """Combine in rank order, 16-bit floats in FP32, rounding to them once, with one NaN."""
    dtype = arrays[0].dtype
    wide = np.float32 if is_float(dtype) and dtype.itemsize == 2 else dtype
    combine = {
        "sum": np.add,
        "avg": np.add,
        "prod": np.multiply,
        "max": functools.partial(_extreme, np.maximum, False),
        "min": functools.partial(_extreme, np.minimum, True),
    }[op]
    with np.errstate(all="ignore"):
        total = functools.reduce(combine, [array.astype(wide) for array in arrays])
        if op == "avg":
            total /= np.array(len(arrays), wide)
        if is_float(dtype):
            total[np.isnan(total)] = np.nan
        return total.astype(dtype)
