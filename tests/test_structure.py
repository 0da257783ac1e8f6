"""The direction of imports, and the convention for private names."""

import ast
import importlib
from pathlib import Path

ROOT = Path(__file__).parents[1]
SOURCES = sorted((ROOT / "normfed").rglob("*.py"))

# What each part of the package may import, besides itself and `errors`.
MAY_IMPORT = {
    "__init__": "",
    "errors": "",
    "user_code": "",
    "metric": "",
    "config": "",
    "ops": "",
    "convolution": "",
    "kept": "",
    "layer_support": "ops",
    "linen": "ops layer_support",
    "nnx": "ops layer_support",
    "models": "user_code config ops kept linen convolution",
    "adapters": "config ops kept linen nnx convolution models",
    "data": "config",
    "diagnostics": "ops",
    "tasks": "user_code metric config",
    "federated": "config ops convolution adapters diagnostics tasks",
    "workdir": "metric config",
    "plotting": "workdir",
    "report": "metric config workdir plotting",
    "studies": "ops linen convolution models adapters data diagnostics federated workdir plotting",
    "experiment": "user_code metric config models adapters data tasks federated workdir report",
    "cli": "user_code config data federated workdir experiment report studies",
}


def imports(path):
    """Yields (module, name) for every import of normfed's own code, also inside functions."""
    for node in ast.walk(ast.parse(path.read_text("utf-8"))):
        if isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            found = [(node.module, alias.name) for alias in node.names]
        else:
            found = [(a.name, "") for a in node.names] if isinstance(node, ast.Import) else []
        yield from (each for each in found if each[0].partition(".")[0] == "normfed")


def test_imports_point_one_way():
    parts = list(MAY_IMPORT)
    for part, allowed in MAY_IMPORT.items():
        assert all(parts.index(other) < parts.index(part) for other in allowed.split())
    for path in SOURCES:
        part = path.relative_to(ROOT / "normfed").parts[0].removesuffix(".py")
        used = {f"{module}.{name}".split(".")[1] for module, name in imports(path)}
        assert used <= {part, "errors", "", *MAY_IMPORT[part].split()}, path


def test_an_underscore_marks_only_what_one_module_keeps_to_itself():
    scripts = [path for name in ("results", "examples") for path in (ROOT / name).glob("*.py")]
    for path in SOURCES + scripts:
        assert path.name == "__init__.py" or not path.name.startswith("_")
        assert not [name for _, name in imports(path) if name.startswith("_")], path


def test_the_examples_use_public_names_only():
    for path in (ROOT / "examples").glob("*.py"):
        for module, name in imports(path):
            assert module == "normfed" or name in importlib.import_module(module).__all__, path
