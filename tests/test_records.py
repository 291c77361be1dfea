import getpass
import json
import socket
import subprocess
import sys
from datetime import timedelta

import fake_records
import pytest

import s2l
from s2l.config.presets import resolve_job
from s2l.config.schema import PROTOCOLS
from s2l.records.record import read_record, write_record
from s2l.records.workspace import Workspace
from s2l.utils import hardware
from s2l.utils.errors import S2LError
from s2l.utils.files import PROJECT_DIRECTORY, hash_bytes


@pytest.fixture(scope="module")
def record(tmp_path_factory):
    return s2l.train("Qbert", "base", scale="smoke", workspace=tmp_path_factory.mktemp("records"))


def test_a_record_round_trips_under_its_contents_hash_and_names_no_user_host_or_path(record, workspace):
    path = write_record(record, workspace.runs_directory)
    assert read_record(path) == record
    assert (
        path
        == workspace.runs_directory / f"atari/Qbert/smoke-base-seed0-{hash_bytes(path.read_bytes())}.json"
    )
    text = path.read_text()
    assert (
        not any(f'"{name}"' in text for name in (getpass.getuser(), socket.gethostname())) and "/" not in text
    )


def test_no_shipped_record_was_edited():
    entries = [entry for entry in Workspace(PROJECT_DIRECTORY).list_entries() if entry.shipped]
    assert entries
    for entry in entries:
        assert entry.name.endswith(
            f"-{hash_bytes((PROJECT_DIRECTORY / 'data/runs' / entry.name).read_bytes())}.json"
        )
        assert entry.record.provenance.commit and not entry.record.config.variant


def test_of_duplicates_the_earliest_counts(record, workspace):
    for days in (1, -1, 0):
        finished = record.provenance.finished + timedelta(days=days)
        write_record(
            record.replace(provenance=record.provenance.replace(finished=finished)), workspace.runs_directory
        )
    assert workspace.find(record.config).record.provenance.finished < record.provenance.finished


def test_a_local_record_takes_precedence_over_a_shipped_one(workspace):
    job = resolve_job("Pong", "base")
    shipped = workspace.find(job.config)
    assert shipped.shipped and not workspace.describe_selection([job.config])
    local = fake_records.make_record(job)
    finished = shipped.record.provenance.finished + timedelta(days=1)
    local = local.replace(provenance=local.provenance.replace(finished=finished))
    workspace.add_record(local)
    assert workspace.find(job.config).record == local
    (note,) = workspace.describe_selection([job.config])
    assert "For 1 run" in note


def test_a_record_stays_readable_after_its_dataset_is_deleted(workspace):
    job = resolve_job("lab/robot/teleop-v0", "base")
    with pytest.raises(S2LError, match="Unknown task"):
        workspace.find(job.config)
    workspace.add_record(fake_records.make_record(job))
    assert workspace.find(job.config)


def test_records_behind_symbolic_links_are_found_once(record, workspace, tmp_path):
    path = write_record(record, tmp_path / "cluster")
    workspace.runs_directory.mkdir(parents=True)
    for name in ("cluster", "second-link"):
        (workspace.runs_directory / name).symlink_to(tmp_path / "cluster")
    (path.parent / "cycle").symlink_to(workspace.runs_directory)
    (workspace.runs_directory / "shipped").symlink_to(PROJECT_DIRECTORY / "data/runs/offline")
    assert [entry.record for entry in workspace.list_entries() if not entry.shipped] == [record]
    (tmp_path / "cluster").rename(tmp_path / "unmounted")
    with pytest.raises(S2LError, match=r"cluster is a symbolic link .* does not exist"):
        workspace.list_entries()


def test_an_older_protocol_opens_but_is_superseded(record, workspace, monkeypatch):
    write_record(record, workspace.runs_directory)
    monkeypatch.setitem(PROTOCOLS, "atari", PROTOCOLS["atari"] + 1)
    config = resolve_job("Qbert", "base", 0, "smoke").config
    assert not workspace.find(config) and workspace.is_superseded(config)


def test_a_field_that_a_record_lacks_takes_its_fixed_default_not_the_scales(record, workspace):
    path = write_record(record, workspace.runs_directory)
    fields = json.loads(path.read_text())
    del fields["config"]["features"]
    path.write_text(json.dumps(fields))
    assert read_record(path).config == record.config.replace(features=512) != record.config


@pytest.mark.parametrize(
    ("corrupt_text", "message"),
    [
        (lambda text: text[:200], "truncated or corrupt.*Restore it"),
        (lambda text: "", "truncated or corrupt"),
        (lambda text: text.replace('"step": [64, ', '"step": ['), "columns of one length"),
        (lambda text: text.replace('"format": 1', '"format": 2'), "format 2.*Upgrade"),
        (lambda text: text.replace('"seed": 0', '"seed": 0, "novelty": 1'), "newer s2l.*novelty"),
    ],
)
def test_a_bad_record_is_named_and_kept(record, workspace, corrupt_text, message):
    path = write_record(record, workspace.runs_directory)
    path.write_text(corrupt_text(path.read_text()))
    with pytest.raises(S2LError, match=f"{path.name}.*{message}"):
        workspace.find(record.config)
    assert path.exists()


def test_the_hardware_hash_distinguishes_cpu_generations_with_one_name(tmp_path, monkeypatch):
    def hash_cpu(family, megahertz):
        info = f"cpu family\t: {family}\nmodel\t\t: 1\nmodel name\t: AMD EPYC\ncpu MHz\t\t: {megahertz}\n\n"
        hardware.CPU_INFO_PATH.write_text(info)
        return hardware.get_hardware_hash.__wrapped__()

    hardware.get_cpu_name()  # cache the real CPU's name for the other tests
    monkeypatch.setattr(hardware, "CPU_INFO_PATH", tmp_path / "cpuinfo")
    assert hash_cpu(25, 2450) == hash_cpu(25, 3500) != hash_cpu(26, 2450)


def test_a_missing_libegl_names_the_packages(tmp_path):
    (tmp_path / "envpool.py").write_text("raise ImportError('libEGL.so.1: cannot open shared object file')")
    command = [sys.executable, "-m", "s2l", "train", "Pong", "--scale", "smoke", "--workspace", "w"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (
        result.returncode and "apt-get install libegl1" in result.stderr and "Traceback" not in result.stderr
    )
