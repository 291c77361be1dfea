"""Renders environments without a display, and encodes videos."""

import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from s2l.utils.errors import S2LError
from s2l.utils.files import write_atomically

PILLOW_SUFFIXES = (".gif", ".webp", ".apng")
FFMPEG_SUFFIXES = (".mp4", ".mkv", ".mov", ".avi")
BLANK_FRAME = np.zeros((16, 16, 3), np.uint8)


def render_frame(vector_env: Any) -> np.ndarray:
    """Return the image [H, W, 3] of the first env of `vector_env`, from envpool or Gymnasium."""
    if sys.platform == "linux":
        os.environ.setdefault("MUJOCO_GL", "egl")  # Gymnasium's first choice needs a display
    try:
        if hasattr(vector_env, "envs"):
            env = vector_env.envs[0].unwrapped
            env.render_mode = "rgb_array"
            return np.array(env.render(), np.uint8)
        vector_env._render_mode = "rgb_array"
        return vector_env.render()[0]
    except Exception as error:  # each OpenGL binding has its own exception types
        raise S2LError(
            f"Cannot render the environment ({type(error).__name__}: {' '.join(str(error).split()):.200}). "
            "If it is a MuJoCo task, it needs an EGL driver: on Debian or Ubuntu, run "
            "`sudo apt-get install libegl-mesa0 libgl1-mesa-dri`."
        ) from None


def check_video_path(path: str | os.PathLike[str]) -> Path:
    """Return `path` with `~` expanded, or raise `S2LError` if no installed library encodes its format."""
    video_path = Path(path).expanduser()
    _encode_video(video_path, [BLANK_FRAME] * 2, 1)
    return video_path


def write_video(path: Path, frames: Sequence[np.ndarray], frames_per_second: int) -> None:
    """Write `frames`, each [H, W, 3], to `path` at `frames_per_second`, in the format of its suffix."""
    write_atomically(path, _encode_video(path, frames, frames_per_second))


def _encode_video(path: Path, frames: Sequence[np.ndarray], frames_per_second: int) -> bytes:
    import imageio.v3 as iio

    suffix = path.suffix.lower()
    options: dict[str, Any]
    if suffix in PILLOW_SUFFIXES:
        options = {"plugin": "pillow", "duration": round(1000 / frames_per_second), "loop": 0}
    elif suffix in FFMPEG_SUFFIXES:
        options = {"plugin": "FFMPEG", "fps": frames_per_second, "macro_block_size": 2}
    else:
        suffixes = ", ".join(PILLOW_SUFFIXES + FFMPEG_SUFFIXES)
        raise S2LError(f"The video path {str(path)!r} must end in one of: {suffixes}.")
    try:
        return iio.imwrite("<bytes>", list(frames), extension=suffix, **options)
    except ImportError:
        raise S2LError(f"A {suffix} video needs ffmpeg: pip install imageio-ffmpeg. Or use .gif.") from None
