"""Rules that keep the source readable. `make lint` checks the layers between its packages."""

import ast
import graphlib
from collections import Counter

from featkit._jit.loader import KERNEL_PACKAGES
from tests.support.files import ROOT

SOURCES = {
    ".".join(path.relative_to(ROOT / "src").with_suffix("").parts).removesuffix(".__init__"): (
        ast.parse(path.read_text())
    )
    for path in (ROOT / "src").rglob("*.py")
}


def imported_by(tree):
    """The modules of featkit, also those that are imported late or only for their types."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names if alias.name in SOURCES)
        if isinstance(node, ast.ImportFrom) and node.module in SOURCES:
            for alias in node.names:
                submodule = f"{node.module}.{alias.name}"
                yield submodule if submodule in SOURCES else node.module


def test_there_is_no_circle_of_imports():
    graph = {name: set(imported_by(tree)) for name, tree in SOURCES.items()}
    order = list(graphlib.TopologicalSorter(graph).static_order())  # It raises CycleError.
    assert order.index("featkit._errors") < order.index("featkit._job.job")


def test_the_key_of_a_cached_kernel_covers_every_module_that_it_may_depend_on():
    def package_of(module):
        """None for a module at the top, which every key covers."""
        name = f"{module}.".split(".")[1]
        return name if name and (ROOT / "src/featkit" / name).is_dir() else None

    for module, tree in SOURCES.items():
        package = package_of(module)
        if package in KERNEL_PACKAGES:
            covered = {None, *KERNEL_PACKAGES[: KERNEL_PACKAGES.index(package) + 1]}
            assert {package_of(name) for name in imported_by(tree)} <= covered, module


def test_no_two_classes_have_the_same_name():
    names = Counter(
        node.name.lstrip("_")
        for tree in SOURCES.values()
        for node in tree.body
        if isinstance(node, ast.ClassDef)
    )
    assert [name for name, count in names.items() if count > 1] == []
