"""Provides the Python and the programs that a machine lacks, from conda-forge and without root.

    bootstrap.py python VERSION PREFIX   print the path of a Python that can run the emulators
    bootstrap.py install PREFIX SPEC...  install conda-forge packages

It runs before s2l is installed, so it imports only the standard library and the py-rattler that it installs.
"""

import argparse
import asyncio
import os
import shutil
import subprocess
import sys
import tempfile
import venv
from pathlib import Path

PROJECT_DIRECTORY = Path(__file__).resolve().parents[1]
RATTLER_REQUIREMENT = "py-rattler==0.30.2"
# On Linux, envpool links against these libraries even for Atari. The keys are conda-forge's packages.
GL_LIBRARIES = {"libegl": "libEGL.so.1", "libopengl": "libOpenGL.so.0"} if sys.platform == "linux" else {}


def provide_python(version: str, prefix: Path) -> Path:
    """Return the path of a Python that can create virtual environments and load `GL_LIBRARIES`.

    Args:
        version: the Python version, such as "3.14".
        prefix: where to install Python and the libraries, unless `python<version>` on PATH is usable.
            conda-forge's Python searches `prefix/lib` for shared libraries, also when it runs from a
            virtual environment, so LD_LIBRARY_PATH need not be set.
    """
    name = f"python{version}"
    conda_python = prefix / "bin" / name
    for candidate in (shutil.which(name), shutil.which(conda_python)):
        if candidate and (executable := _probe_python(candidate)):
            return executable
    install_packages(prefix, [f"python={version}", *GL_LIBRARIES])
    return conda_python


def install_packages(prefix: Path, specs: list[str]) -> None:
    """Make the directory `prefix` a conda environment with the conda-forge packages that `specs` name."""
    print(f"Installing {', '.join(specs)} from conda-forge into {prefix}.", file=sys.stderr)
    with tempfile.TemporaryDirectory() as tools_directory:
        venv.create(tools_directory, symlinks=True, with_pip=True)
        pip_install = [
            f"{tools_directory}/bin/python",
            "-m",
            "pip",
            "install",
            "--quiet",
            "--disable-pip-version-check",
        ]
        library_directory = f"{tools_directory}/rattler"
        subprocess.run(
            [*pip_install, "--target", library_directory, RATTLER_REQUIREMENT], stdout=sys.stderr, check=True
        )
        sys.path.insert(0, library_directory)
        asyncio.run(_solve_and_install(prefix, specs))


async def _solve_and_install(prefix: Path, specs: list[str]) -> None:
    import rattler

    records = await rattler.solve(["conda-forge"], specs, virtual_packages=rattler.VirtualPackage.detect())
    await rattler.install(records, prefix, show_progress=False)


def _probe_python(command: str) -> Path | None:
    """Return the interpreter that `command` starts, or None if it lacks ensurepip or `GL_LIBRARIES`."""
    load_statements = [f"ctypes.CDLL({name!r})" for name in GL_LIBRARIES.values()]
    program = "; ".join(["import ctypes, ensurepip, sys", *load_statements, "print(sys.executable)"])
    # Without these variables, a pyenv shim selects the version in the project's .python-version.
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PYENV_")}
    result = subprocess.run(
        [command, "-c", program], cwd=PROJECT_DIRECTORY, env=environment, capture_output=True, text=True
    )
    return Path(result.stdout.strip()) if result.returncode == 0 else None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    commands = parser.add_subparsers(dest="command", required=True)
    python_parser = commands.add_parser("python")
    python_parser.add_argument("version")
    python_parser.add_argument("prefix", type=Path)
    install_parser = commands.add_parser("install")
    install_parser.add_argument("prefix", type=Path)
    install_parser.add_argument("specs", nargs="+")
    arguments = parser.parse_args()
    try:
        if arguments.command == "python":
            print(provide_python(arguments.version, arguments.prefix.absolute()))
        else:
            install_packages(arguments.prefix.absolute(), arguments.specs)
    except Exception as error:  # py-rattler's exceptions have no common base class
        sys.exit(
            f"Cannot install into {arguments.prefix}: {error}\n"
            "This needs access to PyPI and conda-forge. docs/installing.md has the other ways to install."
        )


if __name__ == "__main__":
    main()
