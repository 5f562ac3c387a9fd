"""Pickling what spawn() sends, where the ranks cannot simply import the caller's modules."""

from __future__ import annotations

import contextlib
import io
import os
import pickle
import sys
import types
from collections.abc import Callable, Iterable, Iterator
from importlib.machinery import ModuleSpec
from importlib.util import spec_from_file_location
from typing import Any

Dumps = Callable[[Any], bytes]


# A module's file, if it has one, and its folders, if it is a package.
_Location = tuple[str | None, list[str] | None]


class _NotingPickler(pickle.Pickler):
    """Notes the modules of functions and classes, which a pickle holds only by name."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.modules: dict[str, str] = {}
        """For each module, the name of one function or class that was pickled from it."""

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, type | types.FunctionType):
            self.modules[str(obj.__module__)] = obj.__qualname__
        return NotImplemented


class _Locations:
    """A rank's last module finder, for modules that the parent (pytest, say) found off sys.path."""

    def __init__(self, names: Iterable[str]) -> None:
        self._by_name: dict[str, _Location] = {}
        for name in names:
            while name not in ("", "__main__"):
                variables = getattr(sys.modules.get(name), "__dict__", {})
                file, folders = variables.get("__file__"), variables.get("__path__")
                if file or folders is not None:
                    self._by_name[name] = file, None if folders is None else list(folders)
                name = name.rpartition(".")[0]

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        file, folders = self._by_name.get(name, (None, None))
        if file:
            return spec_from_file_location(name, file, submodule_search_locations=folders)
        if folders is None:
            return None
        package = ModuleSpec(name, None, is_package=True)
        package.submodule_search_locations = folders
        return package


def pickle_call(fn: Callable[..., Any], args: tuple[Any, ...]) -> bytes:
    """Return the pickle of `fn`, `args`, and the function that is to pickle the result."""
    pickler = _NotingPickler(buffer := io.BytesIO())
    try:
        pickler.dump((fn, args, pickle.dumps))
    except Exception as error:
        call = _with_code(fn, args, f"fn and args do not pickle as they are ({error})")
    else:
        call = buffer.getvalue()
        if "__main__" in pickler.modules and not _is_main_importable():
            cause = f"{pickler.modules['__main__']} is defined in a notebook or at a prompt"
            call = _with_code(fn, args, f"{cause}, where the ranks cannot import it")
    return pickle.dumps((_Locations(pickler.modules), call))


def _with_code(fn: Callable[..., Any], args: tuple[Any, ...], cause: str) -> bytes:
    try:
        import cloudpickle
    except ImportError:
        raise TypeError(
            f"{cause}. Run `pip install cloudpickle`, which lets spawn send code, or define fn "
            "at the top level of a module and import it from there"
        ) from None
    try:
        return bytes(cloudpickle.dumps((fn, args, cloudpickle.dumps)))
    except Exception as error:
        raise TypeError(f"fn, args and the variables that fn uses must pickle: {error}") from error


def unpickle_call(pickled: bytes) -> tuple[Callable[..., Any], tuple[Any, ...], Dumps]:
    """In a rank: undo pickle_call."""
    locations, call = pickle.loads(pickled)
    sys.meta_path.append(locations)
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
    """Hide a `__main__.__file__` such as "<stdin>", which each rank would try to run."""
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
