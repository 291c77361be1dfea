"""Task names as other projects write them: spellings, versions and summary rows."""

import re
from collections import defaultdict
from collections.abc import Iterable

from s2l.config.tasks import GYM_TASKS, find_online_task, normalise_task_name

SUMMARY_WORDS = "mean|median|average|avg|total|sum|iqm|overall|std"
# A summary word on its own, as in `locomotion total` but not in the task `two_sum`, or before a score's name.
SUMMARY_NAME = re.compile(
    rf"(?<![\w/-])({SUMMARY_WORDS})s?([_-](score|return|reward|hns)s?)?(?![\w/-])", re.IGNORECASE
)


def find_known_task(name: str) -> str | None:
    """Return the canonical name of the Atari game or DeepMind Control task `name`, or None."""
    task = find_online_task(re.sub(r"(?i)^(atari(100k)?|ale|dmc)[ _/:-]", "", name))
    return None if task in GYM_TASKS.values() else task  # those names have a version of their own


def unify_task_names(names: Iterable[str]) -> dict[str, str]:
    """Map each of one source's `names` to its task. Spellings are merged, and different versions are not."""
    tasks: dict[str, str] = {}
    for spellings in _group_by_stem(names).values():
        first_by_version = {_get_version(name): name for name in reversed(spellings)}
        if len(first_by_version.keys() - {""}) > 1:
            tasks |= {name: first_by_version[_get_version(name)] for name in spellings}
        else:
            task = find_known_task(spellings[0]) or first_by_version[max(first_by_version)]
            tasks |= dict.fromkeys(spellings, task)
    return tasks


def match_tasks(tasks: Iterable[str], other_tasks: Iterable[str]) -> dict[str, str]:
    """Map each of `tasks` to its spelling among `other_tasks`, or to itself if it is not among them.

    Versions must be equal, unless one name has no version and neither source has a second candidate.
    """
    matches = {}
    others_by_stem = _group_by_stem(other_tasks)
    for stem, names in _group_by_stem(tasks).items():
        others = others_by_stem[stem]
        for name in names:
            matches[name] = name
            for other in others:
                versions = {_get_version(name), _get_version(other)}
                if len(versions) == 1 or ("" in versions and len(names) == len(others) == 1):
                    matches[name] = other
    return matches


def _group_by_stem(names: Iterable[str]) -> defaultdict[str, list[str]]:
    groups = defaultdict(list)
    for name in names:
        groups[normalise_task_name(find_known_task(name) or name)].append(name)
    return groups


def _get_version(name: str) -> str:
    match = re.search(r"(noframeskip|deterministic)?-v\d+$", name.lower())
    return match[0] if match else ""
