"""The run record: one JSON file with a run's config, its curve and its provenance."""

import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Literal, Self

from pydantic import AwareDatetime, Field, ValidationError, model_validator

from s2l.config.presets import Job
from s2l.config.schema import Config, FrozenModel
from s2l.utils.errors import S2LError
from s2l.utils.files import hash_bytes, write_atomically

FORMAT = 1
MAX_RECORD_BYTES = 20_000_000
MAX_NAME_BYTES = 200  # leaves room for a hash within the 255 bytes of a file name
_REMEDY = "Restore it from its source, or move it out of data/runs to train that run again."

# Columns of equal length: `step`, `return`, then diagnostics. None marks a missing value.
Curve = dict[str, list[int | float | None]]
# Called with a job and its curve so far, after each logged row.
Callback = Callable[[Job, Curve], None]


class Provenance(FrozenModel):
    """The code, libraries, hardware and data that produced a record."""

    commit: str | None
    versions: dict[str, str]
    device: str
    machine: str  # the hash of the hardware on which `seconds` was measured
    finished: AwareDatetime
    seconds: list[float]  # the wall time at each point of the curve, summed over all resumptions
    dataset_hash: str | None = None
    strata_hash: str | None = None


class Record(FrozenModel):
    """The result of one run. `method` and `scale` are labels: a run is found by `config` alone."""

    format: Literal[1] = 1
    method: str
    scale: str
    config: Config = Field(discriminator="domain")
    outcome: Literal["completed", "diverged"]
    curve: Curve
    provenance: Provenance

    @model_validator(mode="after")
    def _validate_curve(self) -> Self:
        lengths = {len(column) for column in self.curve.values()} | {len(self.provenance.seconds)}
        if not {"step", "return"} <= self.curve.keys() or len(lengths) > 1 or 0 in lengths:
            raise ValueError("the curve needs `step` and `return`, and columns of one length")
        return self

    def __repr__(self) -> str:
        return f"<{self}>"

    def __str__(self) -> str:
        run_name = f"{self.config.task} {self.method} seed {self.config.seed} ({self.scale})"
        summary = f"{run_name}: {self.outcome} at step {self.curve['step'][-1]:,}"
        if self.outcome != "completed":
            return summary
        last_return = self.curve["return"][-1]
        return (
            f"{summary}, no finished episode"
            if last_return is None
            else f"{summary}, return {last_return:.6g}"
        )


def serialise_record(record: Record) -> bytes:
    """Return `record` as JSON, with one line per field and per column of the curve."""
    fields = record.model_dump(mode="json")
    values = {name: json.dumps(value) for name, value in fields.items()}
    columns = [f"    {json.dumps(name)}: {json.dumps(column)}" for name, column in fields["curve"].items()]
    values["curve"] = "{\n" + ",\n".join(columns) + "\n  }"
    lines = [f'  "{name}": {value}' for name, value in values.items()]
    return ("{\n" + ",\n".join(lines) + "\n}\n").encode()


def write_record(record: Record, runs_directory: Path) -> Path:
    """Write `record` below `runs_directory`, and return its path, which ends in the hash of its content."""
    content = serialise_record(record)
    config = record.config
    stem = sanitise_filename(f"{record.scale}-{record.method}-seed{config.seed}")
    path = (
        runs_directory / config.domain / sanitise_filename(config.task) / f"{stem}-{hash_bytes(content)}.json"
    )
    write_atomically(path, content)
    return path


def read_record(path: Path) -> Record:
    """Read and validate the record at `path`, or raise an `S2LError` that names the file."""
    try:
        if path.stat().st_size > MAX_RECORD_BYTES:
            raise S2LError(
                f"{path} is over {MAX_RECORD_BYTES // 10**6} MB, too large for a record. {_REMEDY}"
            )
        return Record.model_validate_json(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise S2LError(f"Cannot read the record {path}: {error.strerror}. {_REMEDY}") from None
    except UnicodeDecodeError:
        raise S2LError(f"The record {path} is not UTF-8 text. {_REMEDY}") from None
    except ValidationError as error:
        raise _convert_validation_error(error, path) from None


def sanitise_filename(text: str) -> str:
    """Return `text` with only letters, digits, `_` and `-`, truncated to `MAX_NAME_BYTES`."""
    return re.sub(r"[^\w-]", "_", text).encode()[:MAX_NAME_BYTES].decode(errors="ignore")


def _convert_validation_error(error: ValidationError, path: Path) -> S2LError:
    failures = error.errors()
    for failure in failures:
        if failure["loc"] == ("format",) and isinstance(failure["input"], int) and failure["input"] > FORMAT:
            return S2LError(
                f"The record {path} has format {failure['input']}, and this s2l reads up to {FORMAT}. "
                "Upgrade s2l to read it."
            )
    location = ".".join(map(str, failures[0]["loc"]))
    if all(failure["type"] == "extra_forbidden" for failure in failures):
        return S2LError(
            f"The record {path} has a field from a newer s2l ({location}). Upgrade s2l to read it."
        )
    cause = f"{location} {failures[0]['msg']}".strip()
    return S2LError(f"The record {path} is truncated or corrupt ({cause}). {_REMEDY}")
