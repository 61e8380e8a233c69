"""pyproject.toml declares each package that the source imports, with a lower bound."""

import ast
import re
import sys
from importlib.metadata import packages_distributions

import pytest

from support.environment import ROOT, list_requirements, pin_lower_bound


def normalize_name(requirement):
    return re.match(r"[\w.-]+", requirement)[0].lower().replace("_", "-")


def find_imported_modules():
    # An adapter imports only the framework of the object that its caller passes to it.
    adapters = (ROOT / "src/trioflux/agents/frameworks").rglob("*.py")
    for path in set((ROOT / "src").rglob("*.py")).difference(adapters):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and not node.level:
                yield node.module


def test_every_imported_package_is_declared():
    declared = set(map(normalize_name, list_requirements()))
    imported = {module.partition(".")[0] for module in find_imported_modules()}
    distributions = packages_distributions()
    undeclared = [
        package
        for package in sorted(imported - sys.stdlib_module_names - {"trioflux"})
        if declared.isdisjoint(map(normalize_name, distributions.get(package, [package])))
    ]
    assert "trio" in imported and not undeclared


@pytest.mark.parametrize(
    "requirement, expected",
    [
        ("a>=1.2", "a==1.2"),
        ("a[b]>=1,<2", "a[b]==1"),
        ("a==1.0", "a==1.0"),
        ("a>=1,<2; python_version < '3.13'", "a==1; python_version < '3.13'"),
    ],
)
def test_requirement_is_pinned_to_its_lower_bound(requirement, expected):
    assert pin_lower_bound(requirement) == expected


def test_requirement_without_lower_bound_is_rejected():
    with pytest.raises(ValueError, match="no lower bound"):
        pin_lower_bound("a<2")
