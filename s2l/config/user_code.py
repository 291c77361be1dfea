"""Finds, identifies and loads a user's transfer rule. Only `load_rule` executes the user's code.

A config stores such a rule as `module:function@hash`, where the hash is that of the module's syntax tree.
"""

import re
import symtable
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib.util import find_spec, module_from_spec, spec_from_file_location
from pathlib import Path
from typing import Any, get_args

from s2l.config.code_identity import hash_sources
from s2l.config.schema import USER_RULE_PATTERN, Rule
from s2l.utils.errors import S2LError, check_name, make_unknown_name_error

_RULE_REMEDY = (
    'Define the function in a file such as gate.py in the working directory, and pass rule="gate:FUNCTION". '
    "In a notebook, start its cell with `%%writefile gate.py`."
)


@contextmanager
def extend_import_path() -> Iterator[None]:
    """Make the working directory importable, and also its parent if it is a workspace's `notebooks`."""
    working_directory = Path.cwd()
    directories = [str(working_directory)]
    if working_directory.name == "notebooks":
        directories.append(str(working_directory.parent))
    sys.path[:0] = directories
    try:
        yield
    finally:
        for directory in directories:
            sys.path.remove(directory)


def identify_rule(rule: object) -> str:
    """Return the setting `rule` as a config stores it: `module:function` gains the hash of its source."""
    if rule in get_args(Rule):
        return str(rule)
    if not isinstance(rule, str) or rule.startswith("__main__:"):
        raise S2LError(f"rule={rule!r:.80} has no source file that identifies the run. {_RULE_REMEDY}")
    match = re.fullmatch(USER_RULE_PATTERN, rule)
    if not match:
        error = make_unknown_name_error("rule", rule, get_args(Rule))
        raise S2LError(f'{error} A rule of your own is "module:function", as in "gate:apply_gate".')
    if match["hash"]:
        return rule
    path = _find_source_file(match["module"])
    return f"{rule}@{_hash_rule_source(match['function'], path, path.read_bytes())}"


@cache
def load_rule(rule: str) -> Any:
    """Return a config's `rule` as `Chain` takes it: a name unchanged, or else the user's function.

    It executes the very bytes whose hash it has checked, as a new module. An import could return an older
    version of the file, from `sys.modules` or from cached bytecode.
    """
    match = re.fullmatch(USER_RULE_PATTERN, rule)
    if not match:
        return rule
    path = _find_source_file(match["module"])
    source = path.read_bytes()
    source_hash = _hash_rule_source(match["function"], path, source)
    if source_hash != match["hash"]:
        raise S2LError(
            f"This run has rule={rule!r}, but {path} now has the hash {source_hash}. "
            "Restore that version of the file, or start the command again to train the current one."
        )
    suffix = f"_{source_hash}"
    spec = spec_from_file_location(match["module"] + suffix, path)
    assert spec
    module = sys.modules[spec.name] = module_from_spec(spec)
    with extend_import_path():
        exec(compile(source, path, "exec"), vars(module))
    function = getattr(module, match["function"], None)
    if not callable(function) or isinstance(function, type):
        raise S2LError(
            f"{match['function']} in {path} must be a function (own, source) -> activation, or an instance "
            f"of a Linen module, but it is {function!r:.80}."
        )
    return function


def _find_source_file(module_name: str) -> Path:
    """Return the file of `module_name`. For a dotted name, `find_spec` would execute the parent packages."""
    top_level_name, *subnames = module_name.split(".")
    with extend_import_path():
        spec = find_spec(top_level_name)
        candidates = []
        if spec and spec.submodule_search_locations:
            for directory in spec.submodule_search_locations:
                stem = Path(directory, *subnames)
                candidates += [stem / "__init__.py", stem.with_suffix(".py")]
        elif spec and spec.origin and not subnames:
            candidates = [Path(spec.origin)]
    for path in candidates:
        if path.suffix == ".py" and path.is_file():
            return path
    raise S2LError(f"The rule's module {module_name!r} is not in {Path.cwd()} or installed. {_RULE_REMEDY}")


@cache
def _hash_rule_source(function_name: str, path: Path, source: bytes) -> str:
    try:
        symbols = symtable.symtable(source, str(path), "exec").get_symbols()  # type: ignore[arg-type]
    except (SyntaxError, ValueError) as error:
        raise S2LError(f"{path} is not valid Python: {error}. Correct it.") from None
    # A name that the module only imports is refused, since the hash would not cover its source.
    defined_names = [symbol.get_name() for symbol in symbols if symbol.is_assigned()]
    if not defined_names:
        raise S2LError(f"{path} does not define {function_name!r}. Name the module that does.")
    check_name(f"function in {path.name}:", function_name, defined_names)
    return hash_sources({"rule": source})
