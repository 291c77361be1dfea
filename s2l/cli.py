"""Parses the arguments of the `s2l` command, and calls the matching function of `s2l.commands`."""

import contextlib
import sys
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from s2l.utils.errors import RunInterruptedError, S2LError
from s2l.utils.strings import parse_literal

EXIT_ERROR = 1
EXIT_USAGE = 2
EXIT_INTERRUPTED = 130
MAX_WORKERS = 1024
MAX_COUNT = 10**6


class _Parser(ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(EXIT_USAGE, f"Error: {message}. See `{self.prog} --help`.\n")


def main(arguments: Sequence[str] | None = None) -> None:
    """Run the command in `arguments`, by default those of the process."""
    args = parse_arguments(sys.argv[1:] if arguments is None else arguments)
    try:
        from s2l import commands  # imported after parsing, so that `--help` does not wait for pydantic

        getattr(commands, f"run_{args.command}")(args)
    except (RunInterruptedError, KeyboardInterrupt) as interruption:
        print(str(interruption) or "Stopped.", file=sys.stderr)
        raise SystemExit(EXIT_INTERRUPTED) from None
    except MemoryError:
        raise SystemExit(
            "Error: out of memory. Use a smaller scale, network or replay, or fewer workers."
        ) from None
    except S2LError as error:
        print(f"Error: {error}", file=sys.stderr)
        raise SystemExit(EXIT_ERROR) from None


def parse_arguments(arguments: Sequence[str]) -> Namespace:
    """Parse `arguments`, or print the help and exit if there are none."""
    parser = _Parser(
        prog="s2l",
        description="Short-to-Long value learning: draw the paper's figures, and train their runs.",
    )
    subparsers = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, add_options, description in (
        ("reproduce", _add_reproduce_options, "Run the notebooks, which write the figures and tables."),
        ("train", _add_train_options, "Train one run, or resume it if it was stopped."),
        ("evaluate", _add_evaluate_options, "Play episodes with a run's final agent, and record a video."),
        ("sweep", _add_sweep_options, "Train the missing runs of one or more studies."),
        ("status", _add_status_options, "Count each study's runs, and estimate the remaining time."),
        ("benchmark", _add_benchmark_options, "Check this machine, and estimate each study's time on it."),
        (
            "compare",
            _add_compare_options,
            "Apply the paired statistics to result files, or to recorded runs.",
        ),
        ("check", _add_check_options, "Check which of the workspace's records can be contributed."),
        ("collect", _add_collect_options, "Build local Minari datasets, in place of the official ones."),
    ):
        subparser = subparsers.add_parser(name, help=description, description=description)
        add_options(subparser)
        subparser.add_argument(
            "--workspace", metavar="DIR", help="default: the nearest one at or above the working directory"
        )
        subparser.add_argument("--fresh", action="store_true", help="ignore the shipped records")
    return parser.parse_args(arguments or ["--help"])


def _add_reproduce_options(parser: ArgumentParser) -> None:
    parser.add_argument(
        "notebooks", nargs="*", metavar="NOTEBOOK", help="02_atari57, 02 or atari57 (default: all)"
    )
    parser.add_argument(
        "--scale", help="smoke, laptop or paper (default: laptop, and paper if it has a pair)"
    )
    parser.add_argument("--train", action="store_true", help="train the runs that are missing")
    parser.add_argument(
        "-p", dest="parameters", nargs=2, action="append", default=[], metavar=("NAME", "VALUE"),
        help="set a notebook parameter; may be repeated",
    )  # fmt: skip


def _add_train_options(parser: ArgumentParser) -> None:
    parser.add_argument(
        "task", metavar="TASK", help="an Atari game, maze, control task, Gymnasium id or Minari id"
    )
    parser.add_argument("--method", default="s2l4", help="s2l4 (the default), s2l2, base, or an ablation")
    parser.add_argument("--seed", type=int, default=0, metavar="N", help="default: 0")
    _add_scale_option(parser)
    _add_set_option(parser)
    _add_tensorboard_option(parser)


def _add_evaluate_options(parser: ArgumentParser) -> None:
    _add_train_options(parser)
    parser.epilog = "TASK may also be the path of a .safetensors file from data/agents."
    parser.add_argument(
        "--episodes", type=_make_number_parser(int, MAX_COUNT), default=10, metavar="N", help="default: 10"
    )
    parser.add_argument("--video", metavar="FILE", help="also record an episode, such as pong.gif")
    parser.add_argument("--train", action="store_true", help="train the weights if they are missing")
    parser.add_argument(
        "--trust-code", action="store_true", help="import the rule or environment that a weights file names"
    )
    _add_json_option(parser)


def _add_sweep_options(parser: ArgumentParser) -> None:
    parser.add_argument("studies", nargs="+", metavar="STUDY", help="a study that `s2l status` lists, or all")
    _add_grid_options(parser)
    parser.add_argument(
        "--minutes",
        type=_make_number_parser(float, MAX_COUNT),
        metavar="M",
        help="save and stop after this long",
    )
    _add_tensorboard_option(parser)
    parser.add_argument("--no-weights", action="store_true", help="do not keep the runs' final weights")
    parser.add_argument("--on", choices=("local", "slurm"), default="local", help="default: local")
    parser.add_argument(
        "--array", type=_make_number_parser(int, MAX_COUNT), metavar="N",
        help="the maximum number of Slurm jobs (default: 64)",
    )  # fmt: skip
    parser.add_argument(
        "--slurm", type=_parse_sbatch_option, action="append", default=[], metavar="KEY[=VALUE]",
        help="an option for sbatch, such as partition=gpu or gres=gpu:1; may be repeated",
    )  # fmt: skip


def _add_status_options(parser: ArgumentParser) -> None:
    parser.add_argument("studies", nargs="*", metavar="STUDY", help="default: all")
    _add_grid_options(parser)
    _add_json_option(parser)


def _add_benchmark_options(parser: ArgumentParser) -> None:
    parser.add_argument("--scale", default="paper", help="smoke, laptop or paper (the default)")
    _add_workers_option(parser)


def _add_compare_options(parser: ArgumentParser) -> None:
    parser.add_argument(
        "a",
        metavar="A",
        help="a CSV or JSON file, FILE:NAME to pick a column or value, or an arm such as s2l4",
    )
    parser.add_argument("b", nargs="?", metavar="B", help="another, to subtract from A")
    parser.add_argument("--raw", action="store_true", help="do not normalise any score")
    parser.add_argument(
        "--normalise",
        action="store_true",
        help="human-normalise Atari scores even if they do not look like raw returns",
    )
    parser.add_argument("--study", help="the study of an arm (default: that of your own arm, else atari57)")
    parser.add_argument("--scale", help="the scale of an arm (default: that of your own arm, else laptop)")
    parser.add_argument(
        "--out", metavar="DIR", help="also write the tables, and the plot of two sources, here"
    )
    _add_json_option(parser)


def _add_check_options(parser: ArgumentParser) -> None:
    parser.add_argument("--out", metavar="DIR", help="copy the records that pass to DIR/data")


def _add_collect_options(parser: ArgumentParser) -> None:
    parser.add_argument(
        "datasets", nargs="*", metavar="DATASET", help="s2l-local/BODY/QUALITY-v0 (default: the scale's)"
    )
    _add_scale_option(parser)
    parser.add_argument(
        "--train-policies", nargs="*", metavar="BODY",
        help="instead, train the behaviour policies of halfcheetah, hopper or walker2d (default: all)",
    )  # fmt: skip


def _add_grid_options(parser: ArgumentParser) -> None:
    _add_scale_option(parser)
    parser.add_argument(
        "--tasks", nargs="+", action="extend", metavar="TASK", help="replace the study's tasks"
    )
    parser.add_argument(
        "--seeds", nargs="+", action="extend", metavar="SEED", help="ids, such as 0 1 2, not a count"
    )
    _add_set_option(parser)
    parser.add_argument(
        "--arms", metavar="JSON",
        help='''further arms by label, such as '{"mine": {"method": "s2l4", "learning_rate": 1e-4}}\'''',
    )  # fmt: skip
    _add_workers_option(parser)


def _add_workers_option(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--workers", type=_make_number_parser(int, MAX_WORKERS), metavar="N",
        help="the number of concurrent runs (default: one per core, at most four per GPU)",
    )  # fmt: skip


def _add_scale_option(parser: ArgumentParser) -> None:
    parser.add_argument("--scale", default="laptop", help="smoke, laptop (the default) or paper")


def _add_set_option(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--set", dest="overrides", type=_parse_setting, action="append", default=[], metavar="KEY=VALUE",
        help="change a setting, such as steps=50000 or 'discounts=[.8,.99]'; may be repeated",
    )  # fmt: skip


def _add_tensorboard_option(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--tensorboard", metavar="DIR", help="also write each logged row here, for TensorBoard"
    )


def _add_json_option(parser: ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON")


def _parse_setting(text: str) -> tuple[str, Any]:
    name, separator, value = text.partition("=")
    if not separator:
        raise ArgumentTypeError(f"{text!r} is not KEY=VALUE, such as steps=50000")
    return name.strip(), parse_literal(value.strip())


def _parse_sbatch_option(text: str) -> tuple[str, str | bool]:
    name, separator, value = text.partition("=")
    return name, value if separator else True


def _make_number_parser(number_type: type, maximum: int) -> Callable[[str], Any]:
    """Return an argparse type that accepts a `number_type` in the range (0, `maximum`]."""

    def parse_number(text: str) -> Any:
        with contextlib.suppress(ValueError):
            if 0 < (number := number_type(text)) <= maximum:
                return number
        description = "an integer" if number_type is int else "a number"
        raise ArgumentTypeError(f"{text!r} is not {description} above 0 and at most {maximum:,}")

    return parse_number
