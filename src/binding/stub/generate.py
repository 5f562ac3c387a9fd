"""Usage: generate.py MODULE ENUMS

Writes the type stubs of the compiled module and of hccl4py.types. For what `define` binds, the
parameters are read from the module, and their types from the tables here. The rest is in
declarations.pyi.
"""

from __future__ import annotations

import importlib.machinery
import importlib.util
import inspect
import runpy
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple


def by_name(names_by_type: dict[str, str]) -> dict[str, str]:
    return {name: kind for kind, names in names_by_type.items() for name in names.split()}


# Keys are `parameter`, or `function.parameter`. Any other parameter is an integer.
FLAT_PARAMETERS = by_name({
    "_Comm": "hccl_comm comm",
    "_Address": "send_data recv_data buf stream address base handle window op_desc func",
    "_List | _Address": "send_counts send_displs recv_counts recv_displs",
    "_Matrix | _Address": "send_count_matrix",
    "_Array": "source destination",
    "HcclRootInfo | Buffer": "root_info",
    "Iterable[HcclRootInfo | Buffer]": "root_infos",
    "HcclCommConfig | None": "config",
    "_Int": "set_config.config get_config.config",
    "str | bytes | PathLike[str] | PathLike[bytes]": "cluster_info",
    "Iterable[_Int]": "devices ranks",
    "Iterable[_Int] | None": "rank_ids",
    "Iterable[bool]": "use_backup",
    "Sequence[HcclSendRecvItem]": "items",
    "Callable[[int, int], object]": "callback",
    "str": "name",
})  # fmt: skip
# Any other function returns HcclResult.
FLAT_RESULTS = by_name({
    "HcclRootInfo": "get_root_info get_root_info_scalable",
    "HcclComm": "init_rank init_rank_config init_cluster init_cluster_config "
    "init_rank_scalable comm_get_handle_with_name",
    "HcclComm | None": "create_sub_comm_config",
    "list[HcclComm]": "init_all",
    "int": "get_rank_size get_rank_id get_comm_async_error get_comm_config_capability get_config "
    "comm_get_status comm_sym_win_register device_count create_stream malloc",
    "str": "get_comm_name get_error_string soc_name",
    "int | str": "config_get_info",
    "bool": "group_status_get",
    "tuple[int, int]": "comm_sym_win_get",
    "None": "set_device synchronize_stream destroy_stream free copy_to_device copy_to_host",
})  # fmt: skip
METHOD_PARAMETERS = by_name({
    "_Op": "op",
    "_Array": "source",
    "_List": "counts displs send_counts recv_counts send_displs recv_displs",
    "_List | None": "gather_v.counts scatter_v.counts",
    "_Matrix": "matrix",
    "Iterable[_Transfer]": "sends recvs",
})  # fmt: skip


class Form(NamedTuple):
    """The types of an operator's arrays, and of its result."""

    x: str
    out: str
    result: str


FORMS = {
    name: form
    for form, names in {
        Form("_As", "_As", "_As"): "all_reduce broadcast recv",
        Form("_A", "_A", "_A"): "all_gather reduce_scatter all_to_all",
        Form("_A", "_A", "_A | None"): "reduce gather",
        Form("_Array", "_A", "_A"): "all_gather_v reduce_scatter_v all_to_all_v all_to_all_vc "
        "_recv_from_any",
        Form("", "list[Any]", "list[Any]"): "_recv_parts",
        Form("_Array | None", "_A", "_A"): "scatter scatter_v",
        Form("_Array", "_A | None", "_A | None"): "gather_v",
        Form("_Arrays", "", "None"): "send barrier",
        Form("", "", "list[Any]"): "batch_send_recv",
    }.items()
    for name in names.split()
}
# The forms that only block.
CONVENIENCES = {
    "all_reduce": '(self, x: _N, *, op: _Op = "sum") -> _N',
    "broadcast": "(self, x: _N | None, *, root: _Int = 0) -> _N",
    "reduce": '(self, x: _N, *, root: _Int = 0, op: _Op = "sum") -> _N | None',
    "gather": "(self, x: _N, *, root: _Int = 0) -> list[_N] | None",
    "all_gather": "(self, x: _N) -> list[_N]",
    "all_gather_v": "(self, x: _A, out: None = None, counts: _List | None = None) -> _A",
}
# The last parameters, and what they make of the result.
MODES = {
    "async_op: Literal[False] = False, stream: None = None": "{}",
    "async_op: Literal[True], stream: None = None": "Work[{}]",
    "async_op: bool = False, stream: _Stream | None = None": "Work[{}] | Any",
}


def parameters_of(function: Any, types: dict[str, str]) -> Iterator[str]:
    has_star = False
    for name, parameter in inspect.signature(function).parameters.items():
        if parameter.kind is parameter.KEYWORD_ONLY and not has_star:
            has_star = True
            yield "*"
        kind = types.get(f"{function.__name__}.{name}", types.get(name, "_Int"))
        if name == "self":
            yield name
        elif parameter.default is parameter.empty:
            yield f"{name}: {kind}"
        elif name not in ("async_op", "stream"):
            optional = " | None" if parameter.default is None and "None" not in kind else ""
            yield f"{name}: {kind}{optional} = {parameter.default!r}"


def overloads_of(method: Any) -> Iterator[str]:
    name, form = method.__name__, FORMS[method.__name__]
    own = ", ".join(parameters_of(method, {**METHOD_PARAMETERS, "x": form.x, "out": form.out}))
    if name in CONVENIENCES:
        yield f"def {name}{CONVENIENCES[name]}: ..."
    for mode, result in MODES.items():
        yield f"def {name}({own}, {mode}, _as: _Method = ...) -> {result.format(form.result)}: ..."
    if "x: _N" in (on_numbers := CONVENIENCES.get(name, "")):  # And so on NumPy's scalars.
        yield f"def {name}{on_numbers.partition('->')[0].replace('_N', '_Scalar')}-> Any: ..."


def lines_of(core: Any) -> Iterator[str]:
    yield Path(__file__).with_name("declarations.pyi").read_text()
    for method in vars(core.Communicator).values():
        if "async_op" in (getattr(method, "__text_signature__", None) or ""):
            yield from (f"    @overload\n    {each}" for each in overloads_of(method))
    for name, function in vars(core).items():
        if inspect.isbuiltin(function):
            parameters = ", ".join(parameters_of(function, FLAT_PARAMETERS))
            yield f"def {name}({parameters}) -> {FLAT_RESULTS.get(name, 'HcclResult')}: ..."
    yield f"__all__ = {core.__all__}"


def lines_of_types(core: Any, enums: dict[str, Any]) -> Iterator[str]:
    yield from (f"from ._core import {n} as {n}" for n in core.__all__ if n.startswith("Hccl"))
    for name in filter(lambda each: each.startswith("Hccl"), enums):
        yield f"from ._enums import {name} as {name}"
        yield from (f"{member} = {name}.{member}" for member in enums[name].__members__)


if __name__ == "__main__":
    loader = importlib.machinery.ExtensionFileLoader("_core", sys.argv[1])
    module = importlib.util.module_from_spec(
        importlib.machinery.ModuleSpec("_core", loader, origin=sys.argv[1])
    )
    loader.exec_module(module)
    Path("_core.pyi").write_text("\n".join(lines_of(module)) + "\n")
    types = lines_of_types(module, runpy.run_path(sys.argv[2]))
    Path("types.pyi").write_text("\n".join(types) + "\n")
