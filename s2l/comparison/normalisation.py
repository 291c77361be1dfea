"""Puts all sources in one unit, and normalises only values that are plainly raw returns."""

import numpy as np
import pandas as pd

from s2l.analysis.runs import get_score_normaliser
from s2l.comparison.results import Quantity, Results
from s2l.comparison.task_names import find_known_task
from s2l.config.tasks import load_atari_games
from s2l.utils.errors import S2LError

HNS = "HNS"
D4RL_SCORE = "normalised score"
RAW_SCORE = "score"
# A game whose random and human returns both have this magnitude tells returns from normalised scores.
MIN_INFORMATIVE_RETURN = 100
# Values that all have a smaller magnitude than this could be in the unit already.
MAX_TYPICAL_SCORE = {HNS: 5, D4RL_SCORE: 200}


def normalise_scores(sources: list[Results], raw: bool, force: bool) -> tuple[str, list[str]]:
    """Convert the values of `sources` to one unit, in place.

    Args:
        sources: one source, or two with the same tasks.
        raw: leave every value as it is.
        force: treat every value as a raw return, whatever its name and magnitude.

    Returns:
        The unit, and notes on why values were not normalised.
    """
    tasks = list(sources[0].table["task"].unique())
    games = [task for task in tasks if find_known_task(task) in load_atari_games()]
    has_arm = any(source.quantity is Quantity.RECORDED_RETURN for source in sources)
    if 2 * len(games) >= len(tasks) or (games and force):
        unit, tasks = HNS, games
    elif has_arm and all(map(get_score_normaliser, tasks)):
        unit = D4RL_SCORE
    elif force:
        raise S2LError("--normalise needs Atari games, and these tasks include none. Remove the option.")
    else:
        return RAW_SCORE, [
            "Fewer than half of the tasks are Atari games, so none is normalised."
        ] if games else []

    possibly_normalised = [source for source in sources if _is_likely_normalised(source, unit)]
    if raw:
        is_mixed = 0 < len(possibly_normalised) < len(sources)
        return RAW_SCORE, [
            f"Only {possibly_normalised[0].name} looks normalised: check the units."
        ] if is_mixed else []
    if not force:
        non_return_sources = [source for source in sources if source.quantity is Quantity.OTHER]
        if len(non_return_sources) == len(sources):
            name = non_return_sources[0].quantity_name
            return RAW_SCORE, [
                f"{name!r} does not name a return, so it is not normalised. --normalise does so."
            ]
        if ambiguous_sources := non_return_sources or possibly_normalised:
            source = ambiguous_sources[0]
            raise S2LError(
                f"The values of {source.quantity_name!r} in {source.name} are not plainly raw "
                "returns. Are they normalised already? If so, use --raw, which normalises no source. "
                "If they are raw returns, use --normalise."
            )

    references = pd.DataFrame({task: get_score_normaliser(find_known_task(task) or task) for task in tasks})
    for source in sources:
        source.keep_tasks(tasks, "not Atari games; --raw keeps them")
        offsets, scales = (source.table["task"].map(row) for _, row in references.iterrows())
        source.table = source.table.assign(value=(source.table["value"] - offsets) / scales)
    return unit, []


def _is_likely_normalised(source: Results, unit: str) -> bool:
    if source.quantity in (Quantity.RECORDED_RETURN, Quantity.NORMALISED):
        return source.quantity is Quantity.NORMALISED
    rows = source.get_last_rows()
    is_far_below_random = []
    for task, mean in rows.groupby("task")["value"].mean().items():
        game = load_atari_games().get(find_known_task(str(task)) or "")
        if game and (reference := min(abs(game.random), abs(game.human))) >= MIN_INFORMATIVE_RETURN:
            is_far_below_random.append(abs(mean) < reference / 2)
    if 2 * sum(is_far_below_random) > len(is_far_below_random):
        return True
    is_small = (np.abs(rows["value"]) < MAX_TYPICAL_SCORE[unit]).all()
    return bool(is_small) and source.quantity is not Quantity.RETURN
