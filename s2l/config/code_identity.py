"""Identifies the training code by its content, so that runs of edited code never count as the original's.

The hash covers syntax trees without docstrings. It is independent of comments, formatting, line endings,
git and the Python version. `make code-reference` stores the hash of the maintained code.
"""

import ast
import os
import sys
from functools import cache, lru_cache
from importlib.machinery import ModuleSpec

from s2l.utils.errors import S2LError
from s2l.utils.files import PACKAGE_DIRECTORY, hash_bytes

# Every module that can change the curve of a given config. Presets only choose the config's values.
TRAINING_LAYERS = ("agents", "datasets", "envs", "method", "networks", "optimisers", "training")
TRAINING_MODULES = ("config/schema.py", "utils/seeding.py")
EXCLUDED_MODULES = ("method/theory.py",)
REFERENCE_PATH = PACKAGE_DIRECTORY / "config/code_reference.txt"
EDITED_PREFIX = "edited-"


def read_training_sources() -> dict[str, bytes]:
    """Return the source of each training module, by its path relative to the package."""
    paths = [path for layer in TRAINING_LAYERS for path in (PACKAGE_DIRECTORY / layer).rglob("*.py")]
    names = [path.relative_to(PACKAGE_DIRECTORY).as_posix() for path in paths]
    # Skip editors' files, such as `.#pqn.py` and `.ipynb_checkpoints/pqn-checkpoint.py`.
    modules = [name for name in names if all(map(str.isidentifier, name.removesuffix(".py").split("/")))]
    selected = sorted({*modules, *TRAINING_MODULES} - {*EXCLUDED_MODULES})
    return {name: (PACKAGE_DIRECTORY / name).read_bytes() for name in selected}


# `s2l/__init__.py` imports this module, so the snapshot precedes the import of any training module.
_SOURCES_AT_IMPORT = read_training_sources()
# The spec of each module that `check_loaded_code` has verified. Reloading a module replaces its spec.
_verified_specs: dict[str, ModuleSpec | None] = {}


def hash_sources(sources: dict[str, bytes]) -> str:
    """Return the hash of the normalised syntax trees of `sources`, a mapping from path to source."""
    normalised = [f"{name}:{_normalise_source(name, source)}" for name, source in sorted(sources.items())]
    return hash_bytes("\n".join(normalised).encode())


@cache
def get_code_hash() -> str:
    """Return the hash of the training code as it was when s2l was imported."""
    return hash_sources(_SOURCES_AT_IMPORT)


@cache
def get_reference_hash() -> str:
    """Return the hash of the maintained training code."""
    return REFERENCE_PATH.read_text().strip()


def get_code_variant() -> str:
    """Return `S2L_VARIANT` if it is set, else "" for the reference code and "edited-<hash>" for any other."""
    if "S2L_VARIANT" in os.environ:
        return os.environ["S2L_VARIANT"]
    return "" if get_code_hash() == get_reference_hash() else EDITED_PREFIX + get_code_hash()


def check_sources_unchanged() -> None:
    """Raise `S2LError` if the training code on disk has been edited since s2l was imported."""
    sources = read_training_sources()
    if sources != _SOURCES_AT_IMPORT and hash_sources(sources) != get_code_hash():
        raise S2LError(
            "The training code has been edited since s2l was imported. "
            "Restart the kernel, or start the command again."
        )


def check_loaded_code(variant: str) -> None:
    """Raise `S2LError` unless the code loaded in this process may train a run of `variant`.

    Call it after importing the modules that the run needs. Modules that an earlier call has verified are not
    compared again, so editing a file does not stop a worker that has already loaded it.
    """
    code_variant = get_code_variant()
    is_user_label = variant != "" and not variant.startswith(EDITED_PREFIX)
    if variant != code_variant and not is_user_label:
        raise S2LError(
            f"This run has variant={variant!r}, but the training code here has variant={code_variant!r}. "
            "If the code has been edited since the run was planned, start the command again. "
            "Otherwise restore that code, or remove the `variant` setting."
        )
    module_names = ("s2l." + name.removesuffix(".py").replace("/", ".") for name in _SOURCES_AT_IMPORT)
    specs = {name: sys.modules[name].__spec__ for name in module_names if name in sys.modules}
    if any(_verified_specs.get(name) is not spec for name, spec in specs.items()):
        check_sources_unchanged()
        _verified_specs.update(specs)


@lru_cache(maxsize=256)
def _normalise_source(name: str, source: bytes) -> str:
    try:
        return _serialise_node(ast.parse(source))
    except (SyntaxError, ValueError) as error:
        raise S2LError(f"s2l/{name} is not valid Python: {error}. Correct or restore it.") from None


def _serialise_node(node: object) -> str:
    """Serialise a syntax tree. Unlike `ast.dump`, the result is the same on every Python version."""
    if isinstance(node, ast.Constant | ast.MatchSingleton):
        return ascii(node.value)
    if isinstance(node, ast.Name):
        return node.id
    if isinstance(node, list):
        return "[" + ",".join([_serialise_node(item) for item in node if not _is_inert(item)]) + "]"
    if not isinstance(node, ast.AST):
        return ascii(node)
    if isinstance(node, ast.JoinedStr):
        # Some versions of Python 3.12 insert empty strings into f-strings.
        parts = [part for part in node.values if not (isinstance(part, ast.Constant) and part.value == "")]
        return "f" + _serialise_node(parts)
    # Empty fields are omitted: those that a newer Python adds are empty in code that an older one can parse.
    fields = [(name, _serialise_node(value)) for name, value in ast.iter_fields(node) if value]
    arguments = ",".join([f"{name}={text}" for name, text in fields if text != "[]"])
    return f"{type(node).__name__}({arguments})"


def _is_inert(node: object) -> bool:
    """Return whether `node` is a statement without effect: a docstring, `...` or `pass`."""
    return isinstance(node, ast.Pass) or (isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant))
