"""Pickling what spawn() sends, where the ranks cannot import the caller's __main__."""

from __future__ import annotations

import contextlib
import io
import os
import pickle
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

Dumps = Callable[[Any], bytes]


class _MainFinder(pickle.Pickler):
    """Notes a function or class of __main__, which a pickle holds only by name."""

    found = ""

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, type | types.FunctionType) and obj.__module__ == "__main__":
            self.found = obj.__qualname__
        return NotImplemented


def pickle_call(fn: Callable[..., Any], args: tuple[Any, ...]) -> bytes:
    """Return the pickle of `fn`, `args`, and the function that is to pickle the result."""
    finder = _MainFinder(buffer := io.BytesIO())
    try:
        finder.dump((fn, args, pickle.dumps))
    except Exception as error:
        raise TypeError(
            f"fn and args must pickle, so define fn at the top level of a module: {error}"
        ) from error
    if not finder.found or _is_main_importable():
        return buffer.getvalue()
    try:
        import cloudpickle
    except ImportError:
        raise TypeError(
            f"{finder.found} is defined in a notebook or at a prompt, where the ranks cannot "
            "import it. Run `pip install cloudpickle`, which lets spawn send its code, or move "
            "it to a module and import it from there"
        ) from None
    try:
        return bytes(cloudpickle.dumps((fn, args, cloudpickle.dumps)))
    except Exception as error:
        raise TypeError(
            f"fn, args and the global variables that fn uses must pickle: {error}"
        ) from error


def unpickle_call(call: bytes) -> tuple[Callable[..., Any], tuple[Any, ...], Dumps]:
    """In a rank: undo pickle_call."""
    try:
        fn, args, dumps = pickle.loads(call)
    except AttributeError as error:
        raise TypeError(
            "the ranks import fn by its name, so define it at the top level of its module, outside "
            f'`if __name__ == "__main__"`: {error}'
        ) from None
    return fn, args, dumps


@contextlib.contextmanager
def main_hidden_unless_importable() -> Iterator[None]:
    """multiprocessing would have the ranks run a file such as "<stdin>"."""
    variables = vars(sys.modules["__main__"])
    hidden = {}
    if "__file__" in variables and not _is_main_importable():
        hidden["__file__"] = variables.pop("__file__")
    try:
        yield
    finally:
        variables.update(hidden)


def _is_main_importable() -> bool:
    main = sys.modules["__main__"]
    if spec := getattr(main, "__spec__", None):
        # multiprocessing leaves a package's __main__ alone.
        return bool(spec.name.rpartition(".")[2] != "__main__")
    path = getattr(main, "__file__", None)
    return path is not None and os.path.isfile(path) and not path.endswith(".ipynb")
