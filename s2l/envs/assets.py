"""A copy of envpool's DMC models without their textures, for envs that are never rendered.

envpool cannot reseed an env, so each evaluation creates new ones, and MuJoCo spends nearly all of that time
on textures: 80 ms per env for the sky, and 300 ms more for the dog's skin. They have no effect on physics.
"""

import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from s2l.utils.files import prepare_directory

MODEL_DIRECTORY = "mujoco/assets_dmc"  # relative to envpool's `base_path`
MESH_DIRECTORY = "dog_assets"
# Textures keep their names, to which materials refer.
_TEXTURE_PATTERN = re.compile(r'<texture (name="\w+")[^>]*>')
_BLANK_TEXTURE = r'<texture \1 type="2d" builtin="flat" width="1" height="1"/>'
_SKIN_PATTERN = re.compile(r"<skin [^>]*>")


@contextmanager
def create_untextured_assets(base_path: str) -> Iterator[str]:
    """Yield a temporary directory to use in place of envpool's `base_path`, which it reads to create envs."""
    source_directory = Path(base_path, MODEL_DIRECTORY)
    with tempfile.TemporaryDirectory(prefix="s2l-models-") as directory:
        output_directory = Path(directory, MODEL_DIRECTORY)
        for source in source_directory.rglob("*.xml"):
            model = _SKIN_PATTERN.sub("", _TEXTURE_PATTERN.sub(_BLANK_TEXTURE, source.read_text()))
            path = output_directory / source.relative_to(source_directory)
            with prepare_directory(path.parent):
                path.write_text(model)
        (output_directory / MESH_DIRECTORY).symlink_to(source_directory / MESH_DIRECTORY)
        yield directory
