"""The objects that notebooks call, and the notebooks' own sources, on fake records."""

import json
import math
import shlex

import fake_records
import pytest
from commands import commit_all, run_command
from matplotlib.figure import Figure
from notebook_helpers import (
    DEFAULTS,
    OWN_ARM,
    RELEASED_SOURCES,
    SOURCES,
    STUDY_NOTEBOOKS,
    add_first_pair,
    capture_outputs,  # noqa: F401
    execute_source,
    join_text,
    open_notebook,
    read_figure_files,
)

from s2l import cli, studies
from s2l.analysis import curves, metrics, plots, style, tables
from s2l.comparison.compare import compare
from s2l.config import code_identity
from s2l.notebook import Notebook, live
from s2l.notebook.output import EDITABLE_VALUES, REPRODUCE_VARIABLE
from s2l.parameters import read_parameters
from s2l.records import workspace as workspace_module
from s2l.records.workspace import Workspace
from s2l.utils.errors import S2LError

SPECIAL_LABEL = r"=a_b%$ \x{$"
each_version = pytest.mark.parametrize("sources", [SOURCES, RELEASED_SOURCES], ids=["current", "released"])
fail_on_warnings = pytest.mark.filterwarnings("error::RuntimeWarning", "error::UserWarning")


@pytest.fixture
def shipped_pong(tmp_path, monkeypatch):
    """Replace the shipped records with the smoke pair on Pong."""
    project = fake_records.fill_workspace(
        Workspace(tmp_path / "project"), "smoke", ["atari57"], tasks=["Pong"]
    )
    paths = project.runs_directory.rglob("*.json")
    names = [path.relative_to(project.runs_directory).as_posix() for path in paths]
    (project.root / workspace_module.SHIPPED_LIST).write_text("\n".join(names))
    monkeypatch.setattr(workspace_module, "PROJECT_DIRECTORY", project.root)


def save_effects(notebook, name="effects", **options):
    notebook.table(name, tables.effects, notebook.runs.pair(metrics.TERMINAL), **options)


def get_directory_names(workspace):
    return {path.parent.name for path in read_figure_files(workspace)}


def test_the_inventory_counts_shipped_local_and_missing_runs(workspace, outputs, shipped_pong):
    fake_records.fill_workspace(workspace, "smoke", ["atari57"], tasks=["Qbert"])
    open_notebook(workspace)
    assert "4 runs: 2 shipped with the project and 2 trained here. Missing: 2 runs" in outputs[-1]
    assert "games SpaceInvaders;" in outputs[-1]
    assert "[the cost](../docs/" in outputs[-1]
    assert outputs[-1].endswith(f"s2l sweep atari57 --scale smoke --workspace {workspace.root}")
    open_notebook(workspace, fresh=True)
    assert "2 runs: 0 shipped" in outputs[-1]


def test_a_local_record_that_replaces_a_shipped_one_is_noted(workspace, outputs, shipped_pong):
    _, job = studies.build_job_groups("atari57", "smoke", ["Pong"])[0]
    workspace.add_record(fake_records.make_record(job, gain=0.5))
    save_effects(open_notebook(workspace))
    assert "own record is used" in outputs[0]
    assert "own record is used" in outputs[-1]


@pytest.mark.parametrize("variant", ["", "my idea"])
def test_the_training_command_selects_the_same_runs(workspace, outputs, monkeypatch, variant):
    monkeypatch.setenv("S2L_VARIANT", variant)
    changes = {"tasks": ["Pong"], "arms": {"it's; $(mine)": OWN_ARM}, "baseline": "s2l4"}
    open_notebook(workspace, **changes)
    words = shlex.split(outputs[-1].splitlines()[-1])
    assert words[: words.index("s2l")] == ([f"S2L_VARIANT={variant}"] if variant else [])

    calls = []
    monkeypatch.setattr("s2l.notebook.reproduce.run_notebooks", lambda *arguments: calls.append(arguments))
    cli.main(words[words.index("s2l") + 1 :])
    ((names, command_workspace, parameters),) = calls
    assert (names, command_workspace.root) == (["02_atari57"], workspace.root)
    assert parameters.keys() <= DEFAULTS.keys()
    assert read_parameters(parameters) == read_parameters(DEFAULTS | changes | {"train": True})


def test_edited_code_selects_and_names_its_variant_without_training(workspace, outputs, monkeypatch):
    fake_records.fill_workspace(workspace, "smoke", ["atari57"])
    assert "not run" not in set(open_notebook(workspace).claims()["verdict"])
    monkeypatch.delenv("S2L_VARIANT")
    monkeypatch.setattr(code_identity, "get_reference_hash", lambda: "another")
    assert not open_notebook(workspace).runs.found
    assert outputs[-1].splitlines()[-1].split()[:3] == ["s2l", "sweep", "atari57"]

    fake_records.fill_workspace(workspace, "smoke", ["atari57"])
    outputs.clear()
    notebook = open_notebook(workspace)
    save_effects(notebook)
    note = f"Variant: edited-{code_identity.get_code_hash()}."
    assert note in outputs[0]
    assert note in outputs[-1]
    assert set(notebook.claims()["verdict"]) == {"not run"}
    assert get_directory_names(workspace) == {"custom"}


def test_an_edit_after_import_asks_for_a_restart(workspace, monkeypatch):
    sources = code_identity.read_training_sources() | {"method/transfer.py": b"edited = True"}
    monkeypatch.setattr(code_identity, "read_training_sources", lambda: sources)
    with pytest.raises(S2LError, match="Restart the kernel"):
        open_notebook(workspace)


def test_only_the_default_grid_writes_to_the_scale_directory_and_deterministically(workspace, outputs):
    def draw_results(**parameters):
        notebook = open_notebook(workspace, **parameters)
        notebook.figure("bars", plots.sorted_effects, notebook.runs.pair(metrics.TERMINAL), band=0.01)
        save_effects(notebook)
        return read_figure_files(workspace)

    fake_records.fill_workspace(workspace, "smoke", ["atari57"])
    default_files = draw_results()
    assert draw_results() == default_files
    manifest = json.loads(default_files[workspace.root / "figures/smoke/manifest.json"])
    listed_names = {name for entry in manifest.values() for name in entry["files"]}
    assert listed_names | {"manifest.json"} == {path.name for path in default_files}
    local_names = sorted(entry.name for entry in workspace.list_entries() if not entry.shipped)
    assert manifest["02_atari57-bars"]["records"] == local_names
    assert "3 pairs on 3 games" in outputs[-1]

    all_files = draw_results(tasks=["Pong"])
    assert {path.parent.name for path in all_files.keys() - default_files.keys()} == {"custom"}
    assert default_files.items() <= all_files.items()
    assert 'changed: tasks=["Pong"]' in outputs[-1]


@pytest.mark.parametrize(
    "change",
    [
        {"seeds": [0]},
        {"overrides": {"width": 8}},
        {"arms": {"x": OWN_ARM}},
        {"baseline": "s2l4"},
        {"fresh": True},
    ],
)
def test_every_change_writes_to_the_custom_directory(workspace, outputs, change):
    open_notebook(workspace, **change).scorecard()
    assert get_directory_names(workspace) == {"custom"}


def test_deleting_a_record_deletes_what_was_drawn_from_it(workspace, outputs):
    fake_records.fill_workspace(workspace, "smoke", ["atari57"])
    for tasks in (None, ["Pong"], ["Qbert"]):
        save_effects(open_notebook(workspace, tasks=tasks))
    next(workspace.runs_directory.glob("atari/Pong/*.json")).unlink()

    open_notebook(workspace, "control", fresh=True)  # any notebook, at any scale
    assert json.loads((workspace.root / "figures/smoke/manifest.json").read_text()) == {}
    (entry,) = json.loads((workspace.root / "figures/custom/manifest.json").read_text()).values()
    assert entry["parameters"]["tasks"] == ["Qbert"]
    assert {path.name for path in read_figure_files(workspace)} == {"manifest.json", *entry["files"]}


def test_a_table_whose_runs_no_longer_pair_is_deleted(workspace, outputs):
    notebook = open_notebook(fake_records.fill_workspace(workspace, "smoke", ["atari57"]))
    save_effects(notebook)
    notebook.table("effects", tables.effects, notebook.runs.pair(metrics.TERMINAL).where(task="Alien"))
    assert list(read_figure_files(workspace).values()) == [b"{\n\n}\n"]


def test_an_edited_cell_does_not_overwrite_tracked_output(workspace, outputs, monkeypatch):
    workspace.initialise()
    notebook = open_notebook(fake_records.fill_workspace(workspace, "smoke", ["atari57"]))
    save_effects(notebook)
    run_command("git", "init", cwd=workspace.root)
    commit_all(workspace.root)

    def changes_tracked_files():
        save_effects(notebook, side=-1)
        return bool(run_command("git", "diff", "--", "figures/smoke", cwd=workspace.root))

    monkeypatch.delenv(REPRODUCE_VARIABLE, raising=False)
    assert not changes_tracked_files()
    assert "saved in figures/custom" in outputs[-2]
    monkeypatch.setenv(REPRODUCE_VARIABLE, "1")
    (workspace.root / "notebooks/02_atari57.py").write_text("edited = True")
    assert not changes_tracked_files()
    commit_all(workspace.root)
    assert changes_tracked_files()


@each_version
@pytest.mark.parametrize(
    ("name", "edit"),
    [
        ("01_method", ("discounts = (0.9,", "discounts = (0.5,")),
        ("04_theory", ("steps = (0.9,", "steps = (0.5,")),
        ("04_theory", ("0.65, 32", "0.8, 32")),
        ("04_theory", ("0.65, 32", "0.65, 16")),
    ],
)
def test_edited_values_write_to_the_custom_directory(workspace, outputs, sources, name, edit):
    # Save a small table instead of the first figure, and stop there.
    source = sources[name].split("page.show_figure(")[0].split("weights = theory.")[0]
    source += "import pandas\npage.show_table('values', pandas.DataFrame({'γ': discounts}))\n"
    execute_source(source.replace(*edit), workspace)
    assert get_directory_names(workspace) == {"custom"}
    assert any(f"changed: {value_name}=" in outputs[-1] for value_name in EDITABLE_VALUES[name])
    execute_source(source, workspace)
    assert get_directory_names(workspace) == {"custom", "analytic"}


@pytest.mark.parametrize("error", [{"scale": "lapop"}, {"tasks": ["Pnog"]}])
def test_after_a_parameter_error_lower_cells_show_nothing(workspace, outputs, error):
    fake_records.fill_workspace(workspace, "smoke", ["atari57"])
    namespace = DEFAULTS | {"workspace": workspace.root}
    notebook = namespace["nb"] = Notebook("02_atari57", namespace, "atari57")
    paired = notebook.runs.pair(metrics.TERMINAL)
    with pytest.raises(S2LError, match="Did you mean"):
        Notebook("02_atari57", namespace | error, "atari57")
    for run_lower_cell in (
        lambda: notebook.runs,
        lambda: notebook.account(paired),
        lambda: notebook.figure("bars", plots.sorted_effects, paired),
        lambda: notebook.show_table("pairs", paired.pairs),
        notebook.scorecard,
    ):
        with pytest.raises(S2LError, match="run that cell again"):
            run_lower_cell()
    assert not read_figure_files(workspace)


def test_pairs_of_earlier_parameters_are_rejected(workspace, outputs):
    fake_records.fill_workspace(workspace, "smoke", ["atari57"])
    paired = open_notebook(workspace, tasks=["Pong"]).runs.pair(metrics.TERMINAL)
    with pytest.raises(S2LError, match="other parameters"):
        open_notebook(workspace).table("effects", tables.effects, paired.common())
    assert not read_figure_files(workspace)


def test_a_diverged_run_is_listed(workspace, outputs):
    base_job, s2l_job = studies.build_job_groups("atari57", "smoke")[0]
    workspace.add_record(fake_records.make_record(base_job))
    workspace.add_record(fake_records.make_diverged_record(s2l_job))
    notebook = open_notebook(workspace)
    notebook.account(notebook.runs.pair(metrics.TERMINAL))
    assert "Diverged runs: 1" in outputs[-1]
    assert "| Qbert | 0 | s2l4: diverged at step 128 |" in outputs[-1]


@pytest.mark.parametrize("study", ["offline", None])
def test_official_selects_the_official_datasets(workspace, outputs, study):
    tasks = open_notebook(workspace, study, official="true").studies["offline"].tasks
    assert {task.split("/")[0] for task in tasks} == {"mujoco"}


def test_interleaved_rows_grow_each_groups_chart_under_its_labels(workspace, outputs, monkeypatch):
    charts = []

    def record_chart(arm_curves, title, _):
        charts.append((title, {label: len(curve["step"]) for label, curve in arm_curves.items()}))
        return style.Figure(figsize=(0.1, 0.1))

    def train_interleaved(executor, jobs, _):
        own_jobs = [job for job in jobs if job.config.discounts[0] == 0.8]
        for row_count in (1, 2):
            for job in own_jobs:
                executor.callback(job, {"step": [0] * row_count, "return": [0] * row_count})

    monkeypatch.setattr(live, "plot_live_curves", record_chart)
    monkeypatch.setattr(live, "MAX_DRAWING_SHARE", math.inf)
    monkeypatch.setattr(live.LocalExecutor, "run", train_interleaved)
    fake_records.fill_workspace(workspace, "smoke", ["atari57"], tasks=["Pong"])
    open_notebook(workspace, train=True, tasks=["Pong", "Qbert"], arms={"mine": OWN_ARM})
    assert charts == [
        ("Pong, seed 0", {"base": 12, "s2l4": 12, "mine": 1}),
        ("Qbert, seed 0", {"base": 0, "s2l4": 0, "mine": 1}),
        ("Pong, seed 0", {"base": 12, "s2l4": 12, "mine": 2}),
        ("Qbert, seed 0", {"base": 0, "s2l4": 0, "mine": 2}),
    ]
    assert outputs[-3:-1] == ["", ""]  # both charts are removed before the inventory


@pytest.mark.slow
def test_with_arms_only_the_new_arm_trains(workspace, outputs):
    previous_entries = fake_records.fill_workspace(workspace, "smoke", ["atari57"]).list_entries()
    notebook = open_notebook(workspace, train=None, tasks=["Pong"], arms={"mine": OWN_ARM}, baseline="s2l4")
    (record,) = (entry.record for entry in workspace.list_entries() if entry not in previous_entries)
    assert record.config.discounts == (0.8, 0.9, 0.95, 0.99)
    assert any(isinstance(output, bytes) for output in outputs)
    pairs = notebook.runs.pair(metrics.TERMINAL).pairs
    assert list(zip(pairs["arm"], pairs["baseline"], strict=True)) == [("base", "s2l4"), ("mine", "s2l4")]


def test_with_arms_only_the_new_arm_is_missing(workspace, outputs):
    fake_records.fill_workspace(workspace, "smoke", ["atari57"])
    missing = open_notebook(workspace, arms={"mine": OWN_ARM}, baseline="s2l4").runs.missing
    assert [config.discounts for config in missing] == [(0.8, 0.9, 0.95, 0.99)] * 3


@each_version
@pytest.mark.parametrize("name", [name for name in STUDY_NOTEBOOKS if name in RELEASED_SOURCES])
def test_with_no_records_a_notebook_says_so_and_draws_nothing(workspace, outputs, sources, name):
    notebook = execute_source(sources[name], workspace)["nb"]
    assert "There are no runs yet" in outputs[0]
    assert f"s2l sweep {notebook.runs.study} --scale smoke" in outputs[0]
    assert all(isinstance(output, str) for output in outputs)


@pytest.mark.slow
@pytest.mark.parametrize("name", RELEASED_SOURCES)
def test_a_released_notebook_runs_unchanged(workspace, outputs, name):
    add_first_pair(workspace)
    execute_source(RELEASED_SOURCES[name], fake_records.fill_workspace(workspace, "smoke"))
    assert any(isinstance(output, bytes) for output in outputs)
    expected = {"01_method": {"analytic", "custom"}, "04_theory": {"analytic"}}.get(name, {"smoke"})
    assert get_directory_names(workspace) == expected


@pytest.mark.slow
@fail_on_warnings
@pytest.mark.parametrize("name", ["00_claims", *STUDY_NOTEBOOKS])
def test_with_part_of_the_records_a_notebook_shows_those(workspace, outputs, monkeypatch, name):
    monkeypatch.setenv("S2L_WORKSPACE", str(workspace.root))
    fake_records.fill_workspace(workspace, "smoke", share=0.7, seeds=range(4))
    source = SOURCES[name].replace("nb = Notebook(", "workspace = None\nnb = Notebook(")
    execute_source(source, workspace, seeds=range(4))
    assert "Missing:" in outputs[0]
    assert any(isinstance(output, bytes) for output in outputs)
    assert " nan " not in join_text(outputs)
    assert str(workspace.root) not in join_text(outputs)


@pytest.mark.slow
@fail_on_warnings
@pytest.mark.parametrize("name", STUDY_NOTEBOOKS)
def test_a_readers_arm_joins_the_tables_and_can_be_the_baseline(workspace, outputs, name):
    arms = {SPECIAL_LABEL: OWN_ARM, "mine": {"method": "s2l2", "width": 16}}
    fake_records.fill_workspace(workspace, "smoke", arms=arms)
    execute_source(SOURCES[name], workspace, arms=arms, baseline="mine")
    assert "None is missing" in outputs[0]
    assert "There are no pairs" not in join_text(outputs)
    csv_files = [content for path, content in read_figure_files(workspace).items() if path.suffix == ".csv"]
    assert any(SPECIAL_LABEL.encode() in content for content in csv_files)


@pytest.mark.parametrize(("probed_studies", "dotted_count"), [([], 0), (["drift"], 1)])
def test_time_that_includes_probing_is_drawn_dotted(workspace, outputs, probed_studies, dotted_count):
    fake_records.fill_workspace(workspace, "smoke", ["shared-trunk", *probed_studies])
    time_axis = curves.by_steps_and_time(
        open_notebook(workspace, "shared-trunk").runs.pair(metrics.AUC)
    ).axes[1]
    assert len(time_axis.lines) == 4
    dotted_colours = [line.get_color() for line in time_axis.lines if line.get_linestyle() == ":"]
    assert dotted_colours == [style.COLOURS["s2l4"]] * dotted_count
    assert ("probes" in time_axis.get_xlabel()) == bool(probed_studies)


def test_arms_trained_in_a_notebook_can_be_compared_by_label(workspace, outputs):
    arms = {"mine": {"method": "s2l2", "width": 16}}
    fake_records.fill_workspace(workspace, "smoke", ["atari57"], arms=arms)
    open_notebook(workspace, "atari57", arms=arms, train=True)
    assert compare("mine", "base", workspace=workspace.root).paired.count == 3


def test_a_live_chart_of_many_arms_shows_the_first_two_and_those_in_training(workspace, outputs, monkeypatch):
    charts = []
    monkeypatch.setattr(live, "plot_live_curves", lambda curves, *_: charts.append(list(curves)) or Figure())
    groups = studies.build_run_groups("mazes", "laptop", ["maze-0"], [0], arms={"mine": OWN_ARM})
    live.LiveCurves(groups, workspace).add_row(groups[0].jobs["mine"], {"step": [1], "return": [0.5]})
    assert charts == [["base", "s2l4", "mine"]]
