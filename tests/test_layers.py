"""Each package imports only from those below it, and the ones that read records do not import JAX."""

import ast
import sys

import pytest
from commands import ROOT, run_command

# From the bottom up. Modules on one line may import each other.
LAYERS = [
    {"utils"},
    {"config"},
    {"__init__"},
    {"studies"},
    {"records"},
    {"envs"},
    {"optimisers"},
    {"method"},
    {"networks"},
    {"agents"},
    {"datasets"},
    {"training"},
    {"sweep"},
    {"benchmark"},
    {"analysis"},
    {"comparison", "contributions"},
    {"parameters", "colab"},
    {"notebook"},
    {"first_pair"},
    {"commands"},
    {"cli"},
    {"__main__"},
]
RANKS = {name: rank for rank, names in enumerate(LAYERS) for name in names}


def list_imported_layers(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            assert not getattr(node, "level", 0), "Imports are absolute."
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            names = (prefix + alias.name for alias in node.names)
            yield from (name.split(".")[1] for name in names if name.startswith("s2l."))


def test_imports_point_down():
    upward_imports = []
    for path in (ROOT / "s2l").rglob("*.py"):
        layer = path.relative_to(ROOT / "s2l").parts[0].removesuffix(".py")
        upward_imports += [(path, name) for name in list_imported_layers(path) if RANKS[name] > RANKS[layer]]
    assert not upward_imports


@pytest.mark.parametrize(
    ("code", "unused"),
    [
        ("import s2l.cli; s2l.cli.parse_arguments(['status'])", {"pydantic", "numpy", "jax"}),
        ("import s2l.cli, s2l.sweep.slurm; s2l.cli.main(['status'])", {"numpy", "jax", "submitit"}),
        ("import s2l.notebook.reproduce, s2l.comparison.compare", {"jax", "envpool", "minari"}),
    ],
)
def test_heavy_libraries_load_only_where_needed(code, unused, tmp_path):
    output = run_command(sys.executable, "-c", f"{code}; import sys; print(*sys.modules)", cwd=tmp_path)
    modules = set(output.splitlines()[-1].split())
    assert "s2l" in modules
    assert not modules & unused
