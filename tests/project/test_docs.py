"""Every code block of the manual runs, and its tables agree with the code.

A page's blocks run in order, in one directory. A Python block that starts with `# name.py`, and a
JSON block, are saved for the shell blocks that follow; any other Python block runs as two ranks.
Each line of a text block must be in the output of the block before it, where `...` is any text.
A translation must have its page's blocks, and a block that installs from the network is not run.
"""

import inspect
import os
import re
import sys
from pathlib import Path

import pytest

import hccl4py
from harness import COMMAND, ROOT, in_threads, output_of
from npu_jobs import with_torch_npu

PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]
TRANSLATED = [page for page in PAGES if page.with_suffix(".zh-CN.md").exists()]
ORIGINALS = [page for page in PAGES if ".zh-CN" not in page.suffixes]
PATH = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
# The suite itself runs under `make test`, so here make only shows that it knows the target.
PRELUDE = 'make() { command make --dry-run -C "$CHECKOUT" "$@"; }\n'


def bare(directory):
    """What a new user's environment has: none of the suite's settings."""
    return {name: "" for name in os.environ if name.startswith("HCCL")} | {
        "PATH": PATH,
        "HOME": str(directory),
    }


def blocks_of(page):
    return re.findall(r"^```(.*?)\n(.*?)^```$", page.read_text(), re.MULTILINE | re.DOTALL)


def shell(code, directory, prefix=(), **variables):
    command = [*prefix, "bash", "-euc", PRELUDE + code]
    return output_of(*command, cwd=directory, **bare(directory), CHECKOUT=str(ROOT), **variables)


def on_two_hosts(hosts, code, directory):
    def node(index):
        return shell(
            code, directory, hosts.prefix(index), NODE=str(index), FIRST=hosts.addresses[0]
        )

    return "".join(in_threads(2, node))


@pytest.mark.parametrize("page", list(filter(blocks_of, ORIGINALS)), ids=lambda page: page.name)
def test_code_blocks(page, tmp_path, request):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    output, unused = None, set()
    variables = with_torch_npu() if page.stem == "torch_npu" else {}
    for language, code in blocks_of(page):
        named = re.match(r"# (\w+\.py)\n", code)
        if language == "json" or named:
            name = named[1] if named else "ranks.json"
            (tmp_path / name).write_text(code)
            unused.add(name)
        elif language == "python":
            (tmp_path / "block.py").write_text(code)
            output = output_of(*COMMAND, "run", "-n", 2, "block.py", cwd=tmp_path, **bare(tmp_path))
        elif language == "sh":
            output = shell(code, tmp_path, **variables)
            unused -= set(code.split())
        elif language == "sh torch_npu":
            output = shell(code, tmp_path, **with_torch_npu())
        elif language == "sh two-hosts":
            output = on_two_hosts(request.getfixturevalue("hosts"), code, tmp_path)
        elif language != "sh install":
            assert language == "text"
            # With no block before it, it is a diagram.
            for line in code.splitlines() if output is not None else []:
                assert re.search(".*".join(map(re.escape, line.split("..."))), output), line
    assert not unused


@pytest.mark.parametrize("page", TRANSLATED, ids=lambda page: page.name)
def test_a_translation_has_the_same_code_figures_and_links(page):
    def essentials(path):
        text = path.read_text().replace(".zh-CN", "")
        code = [re.sub(r" +#.*", "", code) for _, code in blocks_of(path)]
        names = set(re.findall(r"`([^`\n]+)`", text))
        return (
            code,
            names,
            sorted(re.findall(r"\d+\.\d+", text)),
            re.findall(r"\]\([^#].*?\)", text),
        )

    assert essentials(page) == essentials(page.with_suffix(".zh-CN.md"))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for target, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE)
            assert anchor in [heading.lower().replace(" ", "-") for heading in headings]


def test_the_reference_has_every_name_and_the_real_parameters():
    text = (ROOT / "docs/api.md").read_text()
    methods = [name for name in dir(hccl4py.Communicator) if not name.startswith("_")]
    for name in {*hccl4py.__all__, *hccl4py.acl.__all__, *methods} - {"HcclError", "AclError"}:
        assert re.search(rf"[`.]{name}\b", text), name
    rows = re.findall(r"^\| (Hccl\w+) \| `(\w+)\((.*)\)` \|$", text, re.MULTILINE)
    declared = re.findall(
        r"(Hccl[A-Z]\w+)\((?!\*)", "".join(map(Path.read_text, ROOT.glob("include/hccl/*.h")))
    )
    assert sorted(symbol for symbol, *_ in rows) == sorted(set(declared))
    for symbol, name, parameters in rows:
        function = getattr(hccl4py, name)
        if name == "config_init":
            assert function.__doc__.startswith(f"{name}({parameters})")
        else:
            assert f"({parameters})" == str(inspect.signature(function))
        assert f"({symbol})" in function.__doc__


def test_each_config_field_is_explained_alike_in_the_manual_and_in_help():
    text = (ROOT / "docs/ascend.md").read_text().replace("`", "")
    fields = [name for name in dir(hccl4py.HcclCommConfig) if not name.startswith("_")]
    assert "hcclQos" in fields
    for name in fields:
        assert f"| {name} | {getattr(hccl4py.HcclCommConfig, name).__doc__} |" in text


def found_in_source(pattern, *places):
    paths = [path for place in places for path in ROOT.glob(place)]
    return {name for path in paths for name in re.findall(pattern, path.read_text())}


def test_every_code_variable_and_unsupported_call_is_listed():
    variables = found_in_source(
        r'"(HCCL(?:4PY)?_(?!E_|SUCCESS|DATA_|REDUCE_)\w{3,})"', "src/**/*.cpp", "python/**/*.py"
    )
    unsupported = found_in_source(r"\n\w+\*? (\w+)\(", "src/engine/api/unsupported.cpp")
    codes = {code.name.removeprefix("HCCL_E_") for code in hccl4py.HcclResult if code}
    for page, example, names in (
        ("errors.md", "REMOTE", codes),
        ("environment.md", "HCCL_EXEC_TIMEOUT", variables),
        ("ascend.md", "HcclCommSuspend", {name for name in unsupported if "refus" not in name}),
    ):
        assert example in names
        assert names <= set(re.findall(r"\w+", (ROOT / "docs" / page).read_text()))
