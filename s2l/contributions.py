"""The checks that a record must pass to ship. `s2l check`, CI and `make land` all call them.

They detect mistakes, not forgery: a record is its author's statement of what was run.
"""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from importlib import metadata
from pathlib import Path

from s2l.analysis.claims import EVIDENCE_SCALES
from s2l.analysis.metrics import DRIFT_KINDS
from s2l.analysis.runs import STRATA
from s2l.analysis.text import format_list
from s2l.config.presets import Job
from s2l.config.schema import AtariConfig, Config, MazeConfig, get_probe
from s2l.records.record import Record, read_record, sanitise_filename
from s2l.records.workspace import Workspace, list_matching_configs
from s2l.studies import STUDIES, build_job_groups
from s2l.utils.errors import S2LError
from s2l.utils.files import PROJECT_DIRECTORY, hash_bytes, write_atomically
from s2l.utils.strings import format_count

# pyproject.toml pins these.
EMULATOR_VERSIONS = {name: metadata.version(name) for name in ("envpool", "mujoco", "gymnasium")}
MAX_LISTED_SETTINGS = 3


@dataclass
class CheckResult:
    """The records that may ship, and a message for each that may not. Both are keyed by path."""

    accepted: dict[Path, Record] = field(default_factory=dict)
    rejected: dict[Path, str] = field(default_factory=dict)

    def __str__(self) -> str:
        summary = f"{format_count(len(self.accepted), 'record')} passed, and {len(self.rejected):,} failed."
        return "\n".join([*self.rejected.values(), summary])


def check_workspace(workspace: Workspace) -> CheckResult:
    """Apply `check_records` to the unshipped records of `workspace`, except those of `smoke` scale."""
    entries = [entry for entry in workspace.list_entries() if entry.record.scale != "smoke"]
    paths = [workspace.runs_directory / entry.name for entry in entries if not entry.shipped]
    return check_records(paths, [entry.record for entry in entries if entry.shipped], workspace)


def check_records(
    paths: Iterable[Path], shipped_records: Iterable[Record], workspace: Workspace
) -> CheckResult:
    """Check that each file passes `read_checked_record`, is a missing run of a grid, and is in a whole pair.

    Args:
        paths: the new records. Of several with one config, the earliest finished is accepted.
        shipped_records: the project's records so far. They are not checked, and may complete a pair.
        workspace: holds the drift strata of `paths`.
    """
    result = CheckResult()
    records = {}
    for path in paths:
        try:
            records[path] = read_checked_record(path, workspace)
        except S2LError as error:
            result.rejected[path] = str(error)

    groups = _build_grid_groups({record.config.task for record in records.values()})
    groups_by_config: dict[Config, list[tuple[Job, ...]]] = {}
    for group in groups:
        for job in group:
            groups_by_config.setdefault(job.config, []).append(group)
    known_records = {config: record for record in shipped_records for config in list_matching_configs(record)}

    candidates = {}
    for path, record in sorted(records.items(), key=lambda item: (item[1].provenance.finished, item[0])):
        job = Job(record.config, record.method, record.scale)
        if not any(job in group for group in groups_by_config.get(record.config, [])):
            result.rejected[path] = f"{path} is not a run of a grid: {_describe_modification(job, groups)}."
        elif record.config in known_records:
            result.rejected[path] = f"{path} duplicates an earlier record of {job}. Remove it."
        else:
            candidates[path] = record
            known_records = dict.fromkeys(list_matching_configs(record), record) | known_records

    for path, record in candidates.items():
        if problem := _find_pairing_problem(record, groups_by_config[record.config], known_records):
            result.rejected[path] = f"{path} is not in a whole pair: {problem}."
        else:
            result.accepted[path] = record
    return result


def read_checked_record(path: Path, workspace: Workspace) -> Record:
    """Return the record at `path`, whose drift strata, if any, are shipped or in `workspace`.

    Raises:
        S2LError: unless the file is unedited, its curve is complete, and its code and emulators are known.
    """
    record = read_record(path)
    problem = (
        _find_name_problem(record, path)
        or _find_code_problem(record)
        or _find_curve_problem(record)
        or _find_strata_problem(record, workspace)
    )
    if problem:
        raise S2LError(f"{path} {problem}.")
    return record


def list_record_files(path: Path, record: Record, workspace: Workspace) -> dict[str, Path]:
    """Return the files that ship with `record`: that at `path`, and any strata, by project-relative name."""
    files = {"/".join(["data/runs", *path.parts[-3:]]): path}
    if strata := _locate_strata(record, workspace):
        files[f"data/probes/{strata.name}"] = strata
    return files


def copy_records(records: Mapping[Path, Record], workspace: Workspace, output_directory: Path) -> list[str]:
    """Copy the `list_record_files` of `records` below `output_directory`, and return their names."""
    files: dict[str, Path] = {}
    for path, record in records.items():
        files |= list_record_files(path, record, workspace)
    for name, source in files.items():
        write_atomically(output_directory / name, source.read_bytes())
    return list(files)


def _find_name_problem(record: Record, path: Path) -> str | None:
    stem = sanitise_filename(f"{record.scale}-{record.method}-seed{record.config.seed}")
    filename = f"{stem}-{hash_bytes(path.read_bytes())}.json"
    expected_parts = (record.config.domain, sanitise_filename(record.config.task), filename)
    if path.parts[-3:] == expected_parts:
        return None
    return (
        f"was edited, renamed or moved: its content belongs at {'/'.join(expected_parts)}. "
        "Restore the file as training wrote it"
    )


def _find_code_problem(record: Record) -> str | None:
    if variant := record.config.variant:
        return f"has variant={variant!r}, so it is not a run of the original code. Train it with that code"
    if not re.fullmatch("[0-9a-f]{40}", record.provenance.commit or ""):
        return "names no commit. Train it with s2l installed from a clone or a git URL"
    for name, expected_version in EMULATOR_VERSIONS.items():
        if (version := record.provenance.versions.get(name)) != expected_version:
            return f"was trained with {name} {version}. Train it with {name} {expected_version}"
    return None


def _find_curve_problem(record: Record) -> str | None:
    if record.outcome == "diverged":
        return None
    config = record.config
    if isinstance(config, AtariConfig | MazeConfig):
        steps = [count * config.envs * config.rollout for count in sorted(config.log_schedule)]
    else:
        steps = sorted({*range(0, config.steps, config.eval_every), config.steps})
    if record.curve["step"] != steps:
        return (
            f"is marked completed, but lacks the {len(steps)} rows up to step {steps[-1]:,}. Train it again"
        )
    learners = range(len(config.discounts)) if get_probe(config) else []
    columns = {f"drift_{kind}_{stratum}_{k}" for kind in DRIFT_KINDS for stratum in STRATA for k in learners}
    if missing_columns := columns - record.curve.keys():
        return f"has a probe, but lacks the column {min(missing_columns)}. Train it again"
    return None


def _find_strata_problem(record: Record, workspace: Workspace) -> str | None:
    if not (path := _locate_strata(record, workspace)):
        return None
    if not path.is_file():
        return f"needs its drift strata. Add {path}"
    if hash_bytes(b"".join(path.read_bytes().split())) != record.provenance.strata_hash:
        return f"was measured on other drift strata than {path}. Train it again with that file"
    return None


def _locate_strata(record: Record, workspace: Workspace) -> Path | None:
    """Return the path of a probed record's strata. Shipped ones take precedence, since they cannot change."""
    if not (probe := get_probe(record.config)):
        return None
    from s2l.training.probes import get_strata_filename  # imports JAX

    name = get_strata_filename(probe)
    return PROJECT_DIRECTORY / name if (PROJECT_DIRECTORY / name).exists() else workspace.root / name


def _build_grid_groups(tasks: set[str]) -> list[tuple[Job, ...]]:
    """Return the run groups of `tasks` in every grid that ships, for the original code."""
    groups = []
    for name, study in STUDIES.items():
        for scale in EVIDENCE_SCALES:
            grid_tasks = [task for task in study.grids[scale].tasks if task in tasks]
            groups += build_job_groups(name, scale, grid_tasks, overrides={"variant": ""})
    return groups


def _describe_modification(job: Job, groups: Sequence[tuple[Job, ...]]) -> str:
    """Name the labels and settings in which `job` differs from the most similar job of `groups`."""

    def list_differences(grid_job: Job) -> list[str]:
        actual, expected = ({"method": j.method, "scale": j.scale} | dict(j.config) for j in (job, grid_job))
        return [
            "another probe" if name == "probe" else f"{name}={value!r} instead of {expected[name]!r}"
            for name, value in actual.items()
            if value != expected[name]
        ]

    run_key = (job.config.domain, job.config.task)
    grid_jobs = [
        other for group in groups for other in group if (other.config.domain, other.config.task) == run_key
    ]
    if not grid_jobs:
        return f"no study has the task {job.config.task!r}"
    differences = min(map(list_differences, grid_jobs), key=len)
    return f"it has {format_list(differences, MAX_LISTED_SETTINGS)}"


def _find_pairing_problem(
    record: Record, groups: Sequence[tuple[Job, ...]], known_records: Mapping[Config, Record]
) -> str | None:
    other_jobs = [job for group in groups for job in group if job.config != record.config]
    partners = [known_records[job.config] for job in other_jobs if job.config in known_records]
    if not partners:
        return f"{other_jobs[0]} has no valid record. Run the same sweep again to train it"
    if all(partner.provenance.dataset_hash != record.provenance.dataset_hash for partner in partners):
        return (
            f"its dataset_hash differs from that of the {partners[0].method} run. Train both on one dataset"
        )
    return None
