"""The stubs, the docstrings and the exported symbols match what is really there."""

import ast
import inspect
import re
import sys
from pathlib import Path

import pytest

import hccl4py
from harness import ROOT, output_of
from hccl4py import _backend, _core

STUB = (Path(hccl4py.__file__).parent / "_core.pyi").read_text()


def completeness(item):
    """Of a function's overloads, the one with the most parameters and defaults must match it."""
    if isinstance(item, ast.ClassDef):
        return ()
    positional, keywords, _, defaults = shape(item)
    return len(positional + keywords), len(defaults) - item.args.kw_defaults.count(None)


def declared(node):
    """Return each name in a module or class of the stub, with its fullest declaration."""
    names = {}
    for item in node.body:
        if isinstance(item, ast.FunctionDef | ast.ClassDef):
            names[item.name] = max(names.get(item.name, item), item, key=completeness)
        elif isinstance(item, ast.AnnAssign):
            names[item.target.id] = item
    return names


def shape(function):
    arguments = function.args
    # The module's signatures leave out the parameters that only the package passes.
    keywords = {
        each.arg: default
        for each, default in zip(arguments.kwonlyargs, arguments.kw_defaults, strict=True)
        if not each.arg.startswith("_")
    }
    defaults = [*arguments.defaults, *keywords.values()]
    return (
        [each.arg for each in (*arguments.posonlyargs, *arguments.args)],
        list(keywords),
        arguments.kwarg is not None,
        [default and ast.literal_eval(default) for default in defaults],
    )


def signature_of(function):
    if text := getattr(function, "__text_signature__", None):
        return "f" + re.sub(r"\$module, /,?|\$", "", text)
    return function.__doc__.splitlines()[0]


def compare(node, owner):
    names = declared(node)
    assert {name for name in names if not name.startswith("_")} == {
        name for name in vars(owner) if not name.startswith("_")
    }
    for name, item in names.items():
        if name.startswith("_") and owner is _core:
            continue
        real = vars(owner)[name]
        if isinstance(item, ast.ClassDef):
            compare(item, real)
        elif isinstance(item, ast.FunctionDef) and not isinstance(real, property):
            assert shape(item) == shape(ast.parse(f"def {signature_of(real)}: ...").body[0]), name


def test_the_stub_has_every_name_parameter_and_default_of_the_module():
    compare(ast.parse(STUB), _core)


@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        ("def get_rank_id(", "def rank_id("),
        ("send_displs", "displs"),
        ("root: _Int = 0", "root: _Int = 1"),
    ],
)
def test_a_wrong_name_parameter_or_default_in_the_stub_is_found(right, wrong):
    with pytest.raises(AssertionError):
        compare(ast.parse(STUB.replace(right, wrong)), _core)


def test_the_stub_of_types_has_every_name_of_the_module():
    stub = {}
    exec(
        Path(hccl4py.types.__file__).with_suffix(".pyi").read_text(),
        {"__package__": "hccl4py"},
        stub,
    )
    assert "HCCL_E_PARA" in stub
    assert stub == {
        name: it for name, it in vars(hccl4py.types).items() if not name.startswith("_")
    }


def test_a_type_checker_takes_what_the_manual_teaches(script, tmp_path):
    pytest.importorskip("mypy")
    path = script("""
        import numpy as np, hccl4py
        world = hccl4py.init()
        world.split(world.rank // 2, name="row").barrier()
        world.all_reduce(np.float32(1))
        world.all_reduce({"x": np.ones(1, np.float32)})["x"].sum()
        total: int | None = world.reduce(1)
        hccl4py.Communicator(1, bytearray(bytes(hccl4py.get_root_info())), 0, device="cpu")
    """)
    output_of(sys.executable, path)
    output_of(sys.executable, "-m", "mypy", path, cwd=tmp_path)


def test_the_package_exports_the_whole_flat_api():
    assert "all_reduce" in _core.__all__
    assert set(_core.__all__) <= set(hccl4py.__all__)


def test_every_public_name_has_a_docstring():
    things = [getattr(module, name) for module in (hccl4py, hccl4py.acl) for name in module.__all__]
    for kind in (
        hccl4py.Communicator,
        hccl4py.Work,
        hccl4py.DeviceArray,
        hccl4py.HcclCommConfig,
        hccl4py.HcclSendRecvItem,
    ):
        things += [getattr(kind, name) for name in dir(kind) if not name.startswith("_")]
    for thing in things:
        text = re.sub(r"^\w+\(.*\) -> .*\n*", "", inspect.getdoc(thing) or "")
        assert text, thing
        if callable(thing) and not isinstance(thing, type):
            assert re.search(r"[Rr]aises?\b", text), thing


# Those of Huawei's hccl.h and hccl_comm.h, at config version 12.
PUBLIC_CALLS = """
    AllReduce Broadcast Reduce AllGather AllGatherV ReduceScatter ReduceScatterV Scatter AlltoAll
    AlltoAllV AlltoAllVC Send Recv BatchSendRecv Barrier GetRootInfo CommInitRootInfo
    CommInitRootInfoConfig CommInitClusterInfo CommInitClusterInfoConfig CreateSubCommConfig
    CommInitAll CommDestroy GetRankSize GetRankId GetCommName GetCommAsyncError GetErrorString
    GetCommConfigCapability CommConfigInit SetConfig GetConfig GroupStart GroupEnd GroupStatusGet
    CommSuspend CommResume CommGetStatus CommGetHandleWithName CommWorkingDevNicSet ConfigGetInfo
    CommRegCommStateCallback CommSetMemoryRange CommUnsetMemoryRange CommActivateCommMemory
    CommDeactivateCommMemory CommSymWinRegister CommSymWinDeregister CommSymWinGet
    GetRootInfoScalable CommInitRootInfoScalable GroupEnqueueOp
"""


def test_the_flat_api_binds_every_public_call_of_hccl():
    headers = "".join(path.read_text() for path in ROOT.glob("include/hccl/*.h"))
    functions = [getattr(hccl4py, name) for name in hccl4py.__all__ if name.islower()]
    docs = "".join(each.__doc__ for each in functions if callable(each))
    assert set(re.findall(r"\bHccl(\w+)\((?!\*)", headers)) == set(PUBLIC_CALLS.split())
    assert set(re.findall(r"\(Hccl(\w+)\)", docs)) == set(PUBLIC_CALLS.split())


def test_work_can_be_subscripted_as_the_stub_says():
    assert hccl4py.Work[int].__origin__ is hccl4py.Work


def exported(path):
    return {line.split()[-1] for line in output_of("nm", "-D", "--defined-only", path).splitlines()}


def test_the_engine_exports_its_headers_calls_and_nothing_else():
    text = "".join(path.read_text() for path in (ROOT / "include").rglob("*.h"))
    calls = set(re.findall(r"^HCCL4PY_API [\w *]+?(\w+)\(", text, re.MULTILINE))
    assert {"HcclAllReduce", "aclrtGetSocName", "Hccl4pyGetChip"} <= calls
    assert exported(_backend.ENGINE_PATH) == calls
    in_sdk = set().union(*(exported(path) for path in Path(_backend.SDK_PATH, "lib64").iterdir()))
    assert {name for name in in_sdk if not name.startswith("_")} == calls
    assert "libhccl4py_engine.so" in output_of("readelf", "-d", _backend.ENGINE_PATH)
    assert "libhccl" not in output_of("readelf", "-d", _core.__file__)
