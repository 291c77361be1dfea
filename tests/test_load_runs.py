"""The table of all records, and the documented conversion to rliable's arrays."""

import re

import fake_records
import pytest
from pytest import approx

import s2l
from s2l import studies
from s2l.analysis import metrics
from s2l.analysis.runs import Runs, load_runs
from s2l.config.presets import resolve_job
from s2l.records.workspace import Workspace
from s2l.utils.errors import S2LError
from s2l.utils.files import PROJECT_DIRECTORY


def test_table_has_every_point_and_setting_of_every_domain(workspace):
    fake_records.fill_workspace(workspace, "smoke", ["drift", "control", "offline"])
    table = load_runs(workspace.root, fresh=True)
    entries = Workspace(workspace.root, fresh=True).list_entries()
    assert set(table["record"]) == {entry.name for entry in entries}
    for record, name, _ in entries:
        rows = table[table["record"] == name]
        for column, values in record.curve.items():
            assert list(rows[column].fillna(-1)) == [-1 if value is None else value for value in values]
        expected = (record.config.task, record.method, record.config.discounts, record.config.width)
        assert set(rows[["task", "method", "discounts", "width"]].itertuples(index=False)) == {expected}
    qbert = table.query("task == 'Qbert'").dropna(subset="return")
    assert list(qbert["score"]) == approx(list((qbert["return"] - 163.9) / (13455 - 163.9)))
    assert set(table["unit"]) == {"HNS", "return", "normalised score"}


def test_own_record_takes_precedence_over_the_shipped_one(workspace):
    workspace.add_record(fake_records.make_record(resolve_job("Alien")))
    runs = load_runs(workspace.root).query("task == 'Alien' and method == 'base' and scale == 'laptop'")
    assert set(zip(runs["shipped"], runs["selected"], strict=True)) == {(False, True), (True, False)}


def test_empty_workspace_gives_an_empty_table_and_a_missing_one_an_error(tmp_path):
    assert load_runs(tmp_path, fresh=True).query("task == 'Pong' and step > 0").empty
    with pytest.raises(S2LError, match="not an existing directory"):
        load_runs(tmp_path / "missing")


def test_documented_lines_give_the_runs_by_tasks_array(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(s2l, "load_runs", load_runs, raising=False)
    (code,) = re.findall(r"```python\n(.*?)```", (PROJECT_DIRECTORY / "docs/statistics.md").read_text(), re.S)
    namespace = {}
    exec(code, namespace)
    runs = Runs("atari57", studies.build_run_groups("atari57", "laptop"), Workspace(tmp_path))
    pairs = runs.pair(metrics.TERMINAL).pairs.sort_values("task")
    assert namespace["scores"]["s2l4"] == approx(pairs["value"].to_numpy()[None])
    assert namespace["scores"]["base"] == approx(pairs["against"].to_numpy()[None])
