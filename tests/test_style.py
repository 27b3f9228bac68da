"""The rules of CONTRIBUTING.md that ruff has no check for."""

import ast
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def parsed(*folders):
    for folder in folders:
        for path in sorted((ROOT / folder).rglob("*.py")):
            yield path.relative_to(ROOT), ast.parse(path.read_text())


def hard_to_read(node):
    if isinstance(node, ast.NamedExpr):
        return "an assignment inside an expression"
    if isinstance(node, ast.Assign) and len(node.targets) > 1:
        return "a chained assignment"
    if (
        isinstance(node, ast.Assign)
        and isinstance(node.targets[0], ast.Tuple)
        and isinstance(node.value, ast.Tuple)
    ):
        return "several assignments on one line"
    if isinstance(node, ast.IfExp) and any(isinstance(arm, ast.IfExp) for arm in (node.body, node.orelse)):
        return "a nested conditional expression"
    return None


def imported_by(node):
    if isinstance(node, ast.Import):
        return [alias.name for alias in node.names]
    if isinstance(node, ast.ImportFrom):
        return [f"{node.module}.{alias.name}" for alias in node.names]
    return []


@pytest.fixture(scope="module")
def source():
    return list(parsed("gateway", "middleware"))


@pytest.mark.parametrize("line", ["(a := 1)", "a = b = 1", "a, b = 1, 2", "1 if a else 2 if b else 3"])
def test_each_dense_form_is_recognised(line):
    assert any(hard_to_read(node) for node in ast.walk(ast.parse(line)))


def test_the_source_has_one_assignment_or_condition_to_a_line(source):
    found = []
    for path, tree in source:
        found += [
            f"{path}:{node.lineno}: {hard_to_read(node)}" for node in ast.walk(tree) if hard_to_read(node)
        ]
    assert found == []


def test_every_module_opens_with_its_job(source):
    assert [str(path) for path, tree in source if not ast.get_docstring(tree)] == []


def test_only_the_http_package_imports_aiohttps_server(source):
    importers = set()
    for path, tree in source:
        for node in ast.walk(tree):
            if any(name.startswith("aiohttp.web") for name in imported_by(node)):
                importers.add(path.parent.as_posix())
    assert importers == {"gateway/http"}


def test_no_test_file_is_imported():
    found = []
    for path, tree in parsed("tests", "bench"):
        for node in ast.walk(tree):
            found += [
                f"{path}: {name}"
                for name in imported_by(node)
                if name.startswith("tests.") and ".test_" in name
            ]
    assert found == []
