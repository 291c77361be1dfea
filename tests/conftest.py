import os
import tempfile
from pathlib import Path

import pytest

from s2l.records.workspace import Workspace

# Set on import, before JAX starts, and inherited by every process that a test starts.
os.environ["S2L_VARIANT"] = ""
os.environ.pop("S2L_WORKSPACE", None)
os.environ.pop("S2L_WORKERS", None)
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or each new kernel would compile its libraries again
os.environ["HF_HUB_OFFLINE"] = os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(Path(__file__).parents[1] / ".s2l/compiled"))
os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
_datasets = tempfile.TemporaryDirectory()
os.environ["MINARI_DATASETS_PATH"] = _datasets.name


@pytest.fixture
def workspace(tmp_path):
    return Workspace(tmp_path / "workspace")
