"""The runs that a notebook's parameters select, and the records that the workspace has of them."""

from collections.abc import Mapping
from typing import Any

from s2l import colab
from s2l.analysis.claims import get_claim_studies
from s2l.analysis.runs import Runs
from s2l.config.code_identity import check_sources_unchanged, get_code_variant
from s2l.config.schema import Config
from s2l.config.tasks import OFFICIAL_DATASETS
from s2l.parameters import Parameters
from s2l.records.workspace import RecordEntry, Workspace
from s2l.studies import STUDIES, RunGroup, select_runs
from s2l.utils.errors import S2LError, check_name


class RunSelection:
    """Validates and expands a notebook's grid. Call `load` once any training has finished.

    Args:
        parameters: the notebook's parameters.
        study: a key of `STUDIES`, or None for every study that a claim rests on.
        namespace: the notebook's variables, of which `workspace` is read.

    Attributes:
        changes: the parameters that differ from their defaults and affect the results, by name.
        groups: each study's run groups.
        studies: each study's records, after `load`.
    """

    def __init__(self, parameters: Parameters, study: str | None, namespace: Mapping[str, Any]) -> None:
        check_sources_unchanged()
        self.parameters = parameters
        self.study = study
        self.scale = parameters.scale
        self.variant = get_code_variant()
        self.is_training = self.scale == "smoke" if parameters.train is None else parameters.train
        self.groups = _select_groups(parameters, study)
        self.changes = parameters.model_dump(exclude={"scale", "train", "baseline"}, exclude_defaults=True)

        default_baseline = next(iter(STUDIES[study].arms)) if study else "base"
        self.baseline = parameters.baseline or default_baseline
        if study and self.baseline != default_baseline:
            check_name("baseline", self.baseline, (arm for group in self.groups[study] for arm in group.jobs))
            self.changes["baseline"] = self.baseline

        if self.is_training:
            colab.before_training()  # may move the default workspace to Drive
        root = namespace.get("workspace")
        self.has_explicit_workspace = root not in (None, "", "None")
        self.workspace = Workspace(str(root) if self.has_explicit_workspace else None, parameters.fresh)
        self.studies: dict[str, Runs] = {}

    def load(self) -> None:
        """Read the selected runs' records into `studies`."""
        self.studies = {
            study: Runs(study, groups, self.workspace, self.baseline) for study, groups in self.groups.items()
        }

    def list_groups(self) -> list[RunGroup]:
        """Return the run groups of all studies, in training order."""
        return [group for groups in self.groups.values() for group in groups]

    def list_configs(self) -> list[Config]:
        """Return the config of every selected run, trained or not."""
        return [job.config for group in self.list_groups() for job in group.jobs.values()]

    def get_entries(self) -> dict[str, RecordEntry]:
        """Return the loaded records, by their paths relative to data/runs."""
        return {entry.name: entry for runs in self.studies.values() for entry in runs.found.values()}


def _select_groups(parameters: Parameters, study: str | None) -> dict[str, list[RunGroup]]:
    studies = [study] if study else get_claim_studies()
    arms = parameters.arms if study else {}  # each claim names its own arms

    def select_tasks(tasks: list[str] | None) -> dict[str, list[RunGroup]]:
        return select_runs(studies, parameters.scale, tasks, parameters.seeds, parameters.overrides, arms)

    groups = select_tasks(parameters.tasks)
    if parameters.official:
        if study and parameters.tasks:
            raise S2LError("Give `official=True` or `tasks`, not both: `tasks` may name official datasets.")
        if not (parameters.tasks and groups["offline"]):
            groups["offline"] = select_tasks(list(OFFICIAL_DATASETS))["offline"]
    return groups
