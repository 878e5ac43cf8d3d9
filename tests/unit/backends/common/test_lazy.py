"""`lazy` targets are strings that no type checker follows, so these tests check them."""

import ast
from pathlib import Path

import dyn_cli
from dyn_cli.backends.common.lazy import lazy

PACKAGE_DIR = Path(dyn_cli.__file__).parent


def find_lazy_targets():
    """Yield the argument of every call to `lazy` in the package, which must be a literal."""
    for path in PACKAGE_DIR.rglob("*.py"):
        source = path.read_text()
        if "lazy(" not in source:
            continue
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.Call) and ast.unparse(node.func) == "lazy":
                yield ast.literal_eval(node.args[0])


def is_defined(target):
    """Look for the definition in the source, because the engines cannot be imported here."""
    module, _, name = target.partition(":")
    path = PACKAGE_DIR.parent.joinpath(*module.split("."))
    path = path / "__init__.py" if path.is_dir() else path.with_suffix(".py")
    return path.exists() and any(
        isinstance(node, ast.FunctionDef | ast.ClassDef) and node.name == name
        for node in ast.parse(path.read_text()).body
    )


def test_every_lazy_target_names_a_top_level_function_or_class():
    targets = list(find_lazy_targets())
    assert "dyn_cli.backends.sim.start:start_engine" in targets
    assert [target for target in targets if not is_defined(target)] == []


def test_a_lazy_target_is_imported_only_when_it_is_called():
    lazy("no_such_module:start")
    assert lazy("operator:sub")(5, 2) == 3
