"""Each folder includes only those below it in the diagram of docs/architecture.md."""

import ast
import graphlib
import re

import pytest

from harness import ROOT


def layers_of(part):
    """Return its folders from the top down."""
    diagram = (ROOT / "docs/architecture.md").read_text().split("```")[1]
    block = re.search(rf"^ {part} .*\n(?:  .*\n)*", diagram, re.MULTILINE)[0]
    return re.findall(r"^.{17}(\w+)/", block, re.MULTILINE)


def upward_includes(part, layers):
    return [
        f"{path.relative_to(ROOT)} includes {folder}/"
        for place, layer in enumerate(layers)
        for path in (ROOT / part / layer).rglob("*.[ch]*")
        for folder in re.findall(r'^#include "(\w+)/', path.read_text(), re.MULTILINE)
        if folder not in layers[place:]
    ]


@pytest.mark.parametrize("part", ["src/binding", "src/engine"])
def test_includes_point_down(part):
    layers = layers_of(part)
    assert set(layers) == {path.parent.name for path in (ROOT / part).glob("*/*.cpp")}
    assert upward_includes(part, layers) == []
    assert upward_includes(part, layers[::-1]) != []


def test_the_torch_back_ends_modules_import_one_another_in_no_circle():
    imports = {}
    for path in (ROOT / "python/hccl4py/torch").glob("*.py"):
        nodes = [
            each
            for each in ast.walk(ast.parse(path.read_text()))
            if isinstance(each, ast.ImportFrom)
        ]
        imports[path.stem] = {
            node.module or name.name for node in nodes if node.level == 1 for name in node.names
        }
    assert "_membership" in imports["_translation"]
    graphlib.TopologicalSorter(imports).prepare()
