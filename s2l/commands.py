"""The subcommands of `s2l`. Each imports JAX, pandas or papermill only if it needs them."""

import json
import re
import statistics
import sys
from argparse import Namespace
from collections.abc import Iterable, Sequence
from dataclasses import asdict, replace
from pathlib import Path

from s2l.config import tasks
from s2l.config.memory import check_memory
from s2l.config.presets import SCALES, Job, resolve_job
from s2l.envs.pool import skip_unused_families
from s2l.parameters import parse_arms, parse_tasks
from s2l.records.saved_arms import save_arms
from s2l.records.workspace import Workspace
from s2l.studies import STUDIES, RunGroup, select_runs
from s2l.sweep.disk import describe_weights_size
from s2l.sweep.local import LocalExecutor
from s2l.sweep.plan import Executor, find_missing_jobs, order_jobs, print_training_plan
from s2l.sweep.resources import get_default_worker_count
from s2l.sweep.slurm import SlurmExecutor
from s2l.sweep.status import compute_status, format_status
from s2l.sweep.tensorboard import TensorBoardLogger
from s2l.sweep.timing import TimeEstimator
from s2l.training.process import tune_allocator
from s2l.utils.errors import S2LError, check_name
from s2l.utils.strings import format_count, parse_literal


def run_reproduce(args: Namespace) -> None:
    """Execute the notebooks."""
    from s2l.notebook.reproduce import run_notebooks

    flags = {"scale": args.scale, "train": args.train, "fresh": args.fresh}
    parameters = {name: value for name, value in flags.items() if value}
    parameters |= {name: parse_literal(text) for name, text in args.parameters}
    run_notebooks(args.notebooks, Workspace(args.workspace, args.fresh), parameters)


def run_train(args: Namespace) -> None:
    """Train one run unless it has a record, and print its result."""
    workspace = Workspace(args.workspace, args.fresh)
    job = resolve_job(args.task, args.method, args.seed, args.scale, **dict(args.overrides))
    entry = workspace.find(job.config)
    _print_selection_notes([job], workspace)
    if entry is None:
        check_memory(job.config)
        callback = _make_callback(args)
        tune_allocator()
        if tasks.is_envpool_task(job.config.task):  # a user's own environment may need any family
            skip_unused_families()
        from s2l.training.run import run_job

        workspace.initialise()
        print_training_plan([job], workspace)
        run_job(job, workspace, callback)
        entry = workspace.find(job.config)
        assert entry
    else:
        if job.config.domain == "offline":
            from s2l.training.run import check_dataset

            check_dataset(entry)
        workspace.initialise()
        print("This run ships with s2l: --fresh trains it again." if entry.shipped else "Already trained.")
    print(f"{entry.record}\nRecord: data/runs/{entry.name}")


def run_evaluate(args: Namespace) -> None:
    """Play episodes with a run's final agent, and print their returns."""
    tune_allocator()
    from s2l.training.run import load_agent, prepare_weights
    from s2l.training.video import check_video_path
    from s2l.training.weights import SUFFIX

    if args.video:
        check_video_path(args.video)
    run = (args.task, args.method, args.seed, args.scale)
    overrides = dict(args.overrides)
    if not args.task.endswith(SUFFIX):
        job = resolve_job(*run, **overrides)
        if args.train:
            prepare_weights(job, Workspace(args.workspace, args.fresh), _make_callback(args))
    elif overrides:
        raise S2LError("A weights file has its own settings: remove --set.")
    agent = load_agent(
        *run, workspace=args.workspace, fresh=args.fresh, trust_code=args.trust_code, **overrides
    )
    returns = agent.evaluate(args.episodes).tolist()
    report = {
        "task": agent.config.task,
        "method": agent.record.method,
        "seed": agent.config.seed,
        "scale": agent.record.scale,
        "returns": returns,
        "mean": statistics.fmean(returns),
        "standard_error": statistics.stdev(returns) / len(returns) ** 0.5 if len(returns) > 1 else None,
        "training_return": agent.record.curve["return"][-1],
    }
    if args.json:
        print(json.dumps(report, indent=2), flush=True)
    else:
        error = "" if len(returns) == 1 else f" ± {report['standard_error']:.3g} (standard error)"
        print(agent.record)
        print(
            f"Mean return of {format_count(len(returns), 'episode')}: {report['mean']:.6g}{error}", flush=True
        )
    if args.video:
        print(f"Wrote {agent.record_video(args.video)}", file=sys.stderr)


def run_sweep(args: Namespace) -> None:
    """Train the missing runs of the selected studies."""
    local_executor = LocalExecutor(args.workers, args.minutes, _make_callback(args))
    executor: Executor = local_executor
    if args.on == "slurm":
        executor = SlurmExecutor(local_executor, args.array, dict(args.slurm))
    elif args.slurm or args.array:
        raise S2LError("--slurm and --array are for a cluster: add --on slurm, or remove them.")
    workspace = Workspace(args.workspace, args.fresh)
    selection = _select_runs(args)
    jobs = order_jobs(selection.values())
    missing_jobs = [
        replace(job, keep_weights=not args.no_weights) for job in find_missing_jobs(jobs, workspace)
    ]
    _print_selection_notes(jobs, workspace)
    workspace.initialise()
    save_arms(workspace, parse_arms(args.arms), selection, args.scale, dict(args.overrides))
    if missing_jobs:
        print(describe_weights_size(missing_jobs))
        executor.run(missing_jobs, workspace)
    else:
        hint = "" if args.fresh else " --fresh ignores the shipped ones."
        print(f"Nothing to train: every run has a record.{hint}")


def run_status(args: Namespace) -> None:
    """Print the run counts and the remaining time of each selected study."""
    workspace = Workspace(args.workspace, args.fresh, must_exist=True)
    jobs_by_study = {study: order_jobs([groups]) for study, groups in _select_runs(args).items()}
    all_jobs = [job for jobs in jobs_by_study.values() for job in jobs]
    estimator = TimeEstimator(workspace)
    worker_count = args.workers or get_default_worker_count()
    rows = {
        study: compute_status(jobs, workspace, estimator, worker_count)
        for study, jobs in jobs_by_study.items()
    }
    total = compute_status(all_jobs, workspace, estimator, worker_count)
    if args.json:
        report = {
            "scale": args.scale,
            "workers": worker_count,
            "studies": {study: asdict(row) for study, row in rows.items()},
            "total": asdict(total),
            "notes": workspace.describe_selection(job.config for job in all_jobs),
        }
        print(json.dumps(report, indent=2))
    else:
        _print_selection_notes(all_jobs, workspace)
        print(format_status(rows | {"total": total}, args.scale, worker_count, workspace))


def run_benchmark(args: Namespace) -> None:
    """Check and time this machine."""
    from s2l.benchmark import run

    run.run_benchmark(Workspace(args.workspace), args.scale, args.workers)


def run_compare(args: Namespace) -> None:
    """Print the statistics of one source, or the paired difference of two."""
    from s2l.comparison.compare import compare

    options = {
        name: getattr(args, name) for name in ("raw", "normalise", "study", "scale", "workspace", "fresh")
    }
    comparison = compare(args.a, args.b, **options)
    print(comparison.to_json() if args.json else comparison)
    if args.out:
        for path in comparison.save(args.out):
            print(f"Wrote {path}", file=sys.stderr)


def run_check(args: Namespace) -> None:
    """Check the workspace's own records, and copy those that can ship."""
    from s2l.contributions import check_workspace, copy_records

    workspace = Workspace(args.workspace, args.fresh, must_exist=True)
    result = check_workspace(workspace)
    print(result)
    if args.out and result.accepted:
        names = copy_records(result.accepted, workspace, Path(args.out).expanduser())
        print(f"Copied {format_count(len(names), 'file')} to {Path(args.out, 'data')}.")
    if result.rejected:
        raise S2LError("The records that failed cannot be contributed.")
    if not result.accepted:
        raise S2LError(f"{workspace.root} has no new `laptop` or `paper` record. Check --workspace.")


def run_collect(args: Namespace) -> None:
    """Collect local datasets, or train their behaviour policies."""
    check_name("scale", args.scale, SCALES)
    tune_allocator()
    if args.train_policies is not None:
        from s2l.training.policies import train_policies

        for body in args.train_policies or tasks.GYM_TASKS:
            train_policies(body, Workspace(args.workspace).root / "data/policies")
        return
    from s2l.datasets.collection import collect_datasets

    default_names = tasks.RANDOM_DATASETS if args.scale == "smoke" else tasks.LOCAL_DATASETS
    dataset_ids = collect_datasets(
        args.datasets or default_names, SCALES[args.scale]["offline"]["dataset_steps"]
    )
    print("In Minari:", *dataset_ids, sep="\n  ")


def _select_runs(args: Namespace) -> dict[str, list[RunGroup]]:
    """Return the run groups of each study that the grid options select, in training order."""
    for name in args.studies:
        check_name("study", name, (*STUDIES, "all"))
    task_names = args.tasks and parse_tasks(",".join(text.strip("[], ") for text in args.tasks))
    selects_all = not args.studies or "all" in args.studies
    # Settings that suit Atari, such as minibatch=512, can be invalid for the mazes' small rollouts.
    skips_mazes = args.overrides and not set(task_names or ()) & set(tasks.MAZE_TASKS)
    studies = [
        name
        for name, study in STUDIES.items()
        if name in args.studies or (selects_all and not (skips_mazes and study.domain == "maze"))
    ]
    seeds = args.seeds and [_parse_seed(text) for text in _split_list(args.seeds)]
    selection = select_runs(
        studies, args.scale, task_names, seeds, dict(args.overrides), parse_arms(args.arms)
    )
    return {study: groups for study, groups in selection.items() if groups}


def _make_callback(args: Namespace) -> TensorBoardLogger | None:
    return TensorBoardLogger(args.tensorboard) if args.tensorboard else None


def _print_selection_notes(jobs: Iterable[Job], workspace: Workspace) -> None:
    for note in workspace.describe_selection(job.config for job in jobs):
        print(note)


def _split_list(arguments: Sequence[str]) -> list[str]:
    """Split `0 1`, `0,1` and `[0, 1]` alike."""
    return re.split(r"[\s,]+", " ".join(arguments).strip("[], "))


def _parse_seed(text: str) -> int:
    if not re.fullmatch(r"\d{1,10}", text):
        raise S2LError(f"Invalid seed {text[:40]!r}. Give non-negative integers, as in --seeds 0 1 2.")
    return int(text)
