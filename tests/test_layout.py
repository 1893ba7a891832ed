"""How the package is laid out."""

import ast
import graphlib
import subprocess
import sys
from pathlib import Path

import numguard as ng

PACKAGE = Path(ng.__file__).parent
MODULES = {
    ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__"): path
    for path in PACKAGE.rglob("*.py")
}


def imports_of(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom) and node.module in MODULES:
            for each in node.names:
                whole = f"{node.module}.{each.name}"
                yield whole if whole in MODULES else node.module


def test_imports_form_no_circle():
    graph = {name: set(imports_of(path)) for name, path in MODULES.items()}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(MODULES)


def test_no_module_under_the_ops_imports_a_tool():
    below = ("numguard._core", "numguard.ops", "numguard.reference")
    tools = ("numguard.training", "numguard.tracing", "numguard.checkpoints", "numguard.cli")
    for name in (name for name in MODULES if name.startswith(below)):
        assert not [each for each in imports_of(MODULES[name]) if each.startswith(tools)], name


def test_the_tracers_folders_import_one_way():
    order = ["origin", "asserts", "record", "hints", "explain", "harm", "capture", "session"]
    rank = {n: order.index(n.split(".")[2]) for n in MODULES if n.startswith("numguard.tracing.")}
    for name, own in rank.items():
        assert not [each for each in imports_of(MODULES[name]) if rank.get(each, 0) > own], name


def test_the_guard_loads_without_the_tracer():
    code = "import sys, numguard; numguard.StepGuard; print('numguard.tracing' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"


def test_the_ops_load_without_the_tools():
    code = """
import sys, numguard
numguard.safe_div(1, 2)
print([name for name in sys.modules if name.startswith("numguard") and "tra" in name[:19]])
print(numguard.trace.__name__, numguard.training.StepGuard is numguard.StepGuard)"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\ntrace True\n"
    assert set(ng.__all__) <= set(dir(ng)) and not hasattr(ng, "safe_nothing")
