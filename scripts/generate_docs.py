"""Regenerates the marked sections of the README and docs/ from the code, the records and the benchmarks.

A section lies between `<!-- generated: NAME -->` and `<!-- end -->`. Run it through `make docs`.
"""

import ast
import csv
import inspect
import re
import tempfile
import textwrap
from collections.abc import Callable, Iterable, Iterator
from itertools import pairwise
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

import pandas as pd
from pydantic import BaseModel
from pydantic.fields import FieldInfo

import s2l
from s2l.analysis import claims, metrics
from s2l.analysis.runs import Runs
from s2l.config.presets import RESERVED_FIELDS, SCALES
from s2l.config.schema import CONFIG_CLASSES, Probe
from s2l.records.workspace import Workspace
from s2l.utils.files import PROJECT_DIRECTORY
from s2l.utils.strings import format_significant

SECTION_PATTERN = re.compile(r"(<!-- generated: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)
BOUND_SYMBOLS = {"gt": ">", "ge": "≥", "lt": "<", "le": "≤"}
BENCHMARK_RESULTS_PATH = PROJECT_DIRECTORY / "benchmarks/results.csv"
# The rows of the peers' table, by their case in the results.
BENCHMARK_LABELS = {
    "atari base": "Atari `base`, a rollout",
    "atari s2l4": "Atari `s2l4`, a rollout",
    "sac 2x512": "SAC update, critic 2 × 512",
    "sac 2x512 bfloat16": "The same in bfloat16, against float32",
    "sac 2x64": "SAC update, critic 2 × 64",
    "td3bc 2x512": "TD3+BC update, critics 2 × 512",
    "td3bc 2x64": "TD3+BC update, critics 2 × 64",
    "sac 2x512 s2l4": "SAC update of `s2l4`, 2 × 512",
    "sac 2x64 s2l4": "SAC update of `s2l4`, 2 × 64",
    "td3bc 2x512 s2l4": "TD3+BC update of `s2l4`, 2 × 512",
    "td3bc 2x64 s2l4": "TD3+BC update of `s2l4`, 2 × 64",
    "notebook": "A notebook that trains four runs",
    "first update, warm cache": "`s2l train` to the first update, warm cache",
    "first update, cold cache": "`s2l train` to the first update, cold cache",
}
# The README's comparisons, each with the cases whose ratios make its range.
HEADLINE_CASES = {
    "PyTorch with `kron-torch` on Atari": ("atari base", "atari s2l4"),
    "`d3rlpy` on TD3+BC": ("td3bc 2x512",),
    "`sbx-rl` on SAC": ("sac 2x512",),
}


def format_table(header: Iterable[str], rows: Iterable[Iterable[str]]) -> str:
    columns = list(header)
    lines = [columns, [":--"] * len(columns), *rows]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def read_field_docstrings(model: type[BaseModel]) -> dict[str, str]:
    """Return the docstring of each field of `model`. A subclass's replaces its base class's."""
    docstrings = {}
    for cls in reversed(model.__mro__[: model.__mro__.index(BaseModel)]):
        (definition,) = ast.parse(inspect.getsource(cls)).body
        for field, following in pairwise(definition.body):
            if isinstance(field, ast.AnnAssign) and isinstance(following, ast.Expr):
                docstrings[field.target.id] = following.value.value
    return docstrings


def format_type(field: FieldInfo) -> str:
    annotation = field.annotation
    if get_origin(annotation) is Literal:
        return ", ".join(f"`{choice}`" for choice in get_args(annotation))
    if get_origin(annotation) is tuple:
        return "list"
    if not isinstance(annotation, type):
        return "bool or mapping" if Probe in get_args(annotation) else "str"
    bounds = [
        f"{symbol} {getattr(constraint, name):,}"
        for name, symbol in BOUND_SYMBOLS.items()
        for constraint in field.metadata
        if hasattr(constraint, name)
    ]
    return ", ".join([annotation.__name__, *bounds])


def format_value(value: Any) -> str:
    if isinstance(value, float):
        return f"`{value:.4g}`"
    return f"`{value!r}`".replace(",)", ")").replace("(", "[").replace(")", "]").replace("'", '"')


def generate_settings() -> str:
    sections = []
    titles = {"atari": "Atari", "control": "Online control", "offline": "Offline control", "maze": "Mazes"}
    for domain, model in CONFIG_CLASSES.items():
        docstrings = read_field_docstrings(model)
        laptop_settings = SCALES["laptop"][domain]
        rows = [
            (
                f"`{name}`",
                format_type(field),
                format_value(field.default),
                format_value(laptop_settings[name]) if name in laptop_settings else "",
                docstrings[name],
            )
            for name, field in model.model_fields.items()
            if name not in RESERVED_FIELDS
        ]
        table = format_table(("Name", "Type", "Default", "`laptop`", "Meaning"), rows)
        sections.append(f"## {titles.get(domain, domain.title())}\n\n{model.__doc__}\n\n{table}")
    rows = [
        (
            f"`{name}`",
            format_type(Probe.model_fields[name]),
            format_value(Probe.model_fields[name].default),
            text,
        )
        for name, text in read_field_docstrings(Probe).items()
    ]
    sections.append(
        f"## Drift probes\n\n{Probe.__doc__}\n\n{format_table(('Name', 'Type', 'Default', 'Meaning'), rows)}"
    )
    return "\n\n".join(sections)


def format_signature(name: str, member: Any) -> str:
    """Return the call signature of `member` without annotations."""
    parameters = inspect.signature(member).parameters.values()
    is_module = hasattr(member, "apply")  # a Flax module, whose constructor adds `parent` and `name`
    omitted = {"self", *(("parent", "name") if is_module else ())}
    unannotated = [
        parameter.replace(annotation=parameter.empty)
        for parameter in parameters
        if parameter.name not in omitted
    ]
    return re.sub(r"np\.\w+\((\d+)\)", r"\1", f"{name}{inspect.Signature(unannotated)}")


def format_docstring(member: Any) -> str:
    """Convert a Google-style docstring to Markdown."""
    paragraphs = []
    for paragraph in re.split(r"\n\n(?=\S)", inspect.getdoc(member)):
        title, _, body = paragraph.partition(":\n")
        body = textwrap.dedent(body)
        if title in ("Args", "Attributes", "Raises"):
            items = [" ".join(item.split()).partition(": ") for item in re.split(r"\n(?=\S)", body)]
            lines = [f"- `{names.replace(', ', '`, `')}`: {text}" for names, _, text in items]
            paragraph = "\n".join([f"{title}:", "", *lines])
        elif title == "Returns":
            paragraph = f"Returns: {' '.join(body.split())}"
        paragraphs.append(paragraph)
    return "\n\n".join(paragraphs)


def generate_api() -> str:
    sections = []
    for name in s2l.__all__:
        member = getattr(s2l, name)
        is_exception = inspect.isclass(member) and issubclass(member, Exception)
        signature = "" if is_exception else f"```text\n{format_signature(f's2l.{name}', member)}\n```\n\n"
        sections.append(f"## {name}\n\n{signature}{format_docstring(member)}")
    return "\n\n".join(sections)


def format_paper_curves(runs: Runs) -> str:
    """Return the Markdown that shows the learning curves of `runs`, or "" if they have no valid pair."""
    paired = runs.pair(metrics.TERMINAL)
    if paired.empty:
        return ""
    return (
        f"At `paper` scale, Atari has {paired.count} of the paper's {len(runs.groups)} pairs, on "
        f"{paired.pairs['task'].nunique()} of its {len(runs.tasks)} games. "
        "You can [add more](docs/adding-runs.md).\n\n"
        "![Learning curves of PQN and S2L-4 at paper scale](figures/paper/02_atari57-curves.png)"
    )


def generate_results() -> str:
    with tempfile.TemporaryDirectory() as directory:
        workspace = Workspace(directory)
        runs = {scale: claims.load_claim_runs(workspace, scale) for scale in claims.EVIDENCE_SCALES}
    card = pd.concat(claims.scorecard(studies, scale) for scale, studies in runs.items())
    return f"{claims.summarise_main_claims(card)}\n\n{format_paper_curves(runs['paper']['atari57'])}".strip()


def read_benchmark_rows(path: Path) -> list[dict[str, str]]:
    return list(csv.DictReader(path.read_text().splitlines()))


def list_distinct(rows: Iterable[dict[str, str]], column: str) -> list[str]:
    """Return the non-empty values of `column`, in the order of their first occurrence."""
    return list(dict.fromkeys(row[column] for row in rows if row[column]))


def format_seconds(text: str) -> str:
    seconds = float(text)
    return f"{format_significant(seconds)} s" if seconds >= 1 else f"{format_significant(1000 * seconds)} ms"


def format_timing(row: dict[str, str] | None) -> str:
    if row is None:
        return "not measured"
    if not row["peer"]:
        return format_seconds(row["ours"])
    return f"**{row['ratio']}×**: {format_seconds(row['ours'])} against {format_seconds(row['peer'])}"


def generate_peers(path: Path = BENCHMARK_RESULTS_PATH) -> str:
    rows = read_benchmark_rows(path)
    machines = list_distinct(rows, "machine")
    timings = []
    for case, label in BENCHMARK_LABELS.items():
        if by_machine := {row["machine"]: row for row in rows if row["case"] == case}:
            peer_name = next(iter(by_machine.values()))["peer_name"]
            timings.append([label, peer_name, *(format_timing(by_machine.get(name)) for name in machines)])
    provenance = []
    for machine in machines:
        machine_rows = [row for row in rows if row["machine"] == machine]
        columns = ("peak_gflops", "commit", "python", "jax", "peer_versions")
        provenance.append([machine, *("; ".join(list_distinct(machine_rows, name)) for name in columns)])
    provenance_header = ("Machine", "float32 peak, GFLOP/s", "s2l commit", "Python", "JAX", "Peers")
    timings_table = format_table(("Work", "Peer", *machines), timings)
    return f"{timings_table}\n\n{format_table(provenance_header, provenance)}"


def generate_speed(path: Path = BENCHMARK_RESULTS_PATH) -> str:
    sentences = []
    for platform in ("cpu", "gpu"):
        rows = [row for row in read_benchmark_rows(path) if row["device"].startswith(platform)]
        clauses = []
        for comparison, cases in HEADLINE_CASES.items():
            if ratios := [float(row["ratio"]) for row in rows if row["case"] in cases]:
                bounds = dict.fromkeys(f"{ratio:.1f}" for ratio in (min(ratios), max(ratios)))
                clauses.append(f"{'–'.join(bounds)}× as fast as {comparison}")
        if clauses:
            machines = "; ".join(list_distinct(rows, "machine"))
            sentence = f"On a {platform.upper()} ({machines}), at the paper's sizes, s2l is:"
            sentences.append("\n".join([sentence, "", *(f"- {clause}" for clause in clauses)]))
    return "\n\n".join(sentences)


GENERATORS: dict[str, Callable[[], str]] = {
    "settings": generate_settings,
    "api": generate_api,
    "results": generate_results,
    "peers": generate_peers,
    "speed": generate_speed,
}


def generate_pages() -> Iterator[tuple[Path, str]]:
    """Yield each page that has generated sections, with its up-to-date text."""
    for path in (PROJECT_DIRECTORY / "README.md", *sorted(PROJECT_DIRECTORY.glob("docs/*.md"))):
        text, count = SECTION_PATTERN.subn(
            lambda match: f"{match[1]}\n{GENERATORS[match[2]]()}\n\n{match[3]}", path.read_text()
        )
        if count:
            yield path, text


if __name__ == "__main__":
    for path, text in generate_pages():
        path.write_text(text)
