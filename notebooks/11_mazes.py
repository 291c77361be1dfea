# ---
# jupyter:
#   jupytext:
#     cell_metadata_filter: tags,cellView,jupyter,-all
#     formats: ipynb,py:percent
#     notebook_metadata_filter: -jupytext.text_representation
#   kernelspec:
#     display_name: Python 3 (ipykernel)
#     language: python
#     name: python3
# ---

# %% cellView="form" jupyter={"source_hidden": true}
# @title Set-up. On Colab, it installs s2l
source = ""  # @param {type:"string", placeholder:"the project's git URL, wheel or directory"}
use_drive = True  # @param {type:"boolean"}

import sys

if "google.colab" in sys.modules:
    from importlib import metadata

    if not any(metadata.distributions(name="s2l")):
        from pathlib import Path
        from subprocess import run

        from google.colab import drive

        if not source:
            raise ValueError("Set `source` to the project's git URL, wheel or directory, and run again.")
        if source.startswith("/content/drive/"):
            drive.mount("/content/drive")
        target = Path(source).absolute()
        if "://" in source:
            target = source if source.endswith(".whl") else "git+" + source.removeprefix("git+")
        # Another JAX would not match Colab's CUDA plugin, and the kernel cannot reload what it has imported.
        with Path("pins.txt").open("w") as pins:
            for module, names in metadata.packages_distributions().items():
                if module.startswith("jax") or module in sys.modules:
                    pins.writelines(f"{name}=={metadata.version(name)}\n" for name in names)
        command = [sys.executable, "-m", "pip", "install", "--constraint", "pins.txt", target]
        result = run(command, capture_output=True, text=True)
        if result.returncode:
            raise RuntimeError(f"pip could not install {source}:\n{result.stdout[-2000:]}{result.stderr}")

    from s2l import colab

    colab.set_up(use_drive)

from s2l.utils.interrupts import install_interrupt_handler

install_interrupt_handler()

# %% [markdown]
# # Can we watch the method work?
#
# *Our own test bed, not a section of the paper*
#
# One Atari run at the paper's scale takes hours, and nobody knows the values that it should have learned. A
# small maze has neither problem. A run takes seconds, so every question gets 40 pairs, and value iteration
# gives the exact answer to hold beside each learner.
#
# **The design.** There are [twenty mazes](../docs/mazes.md) of 11 × 11 cells, each with two exits, worth .6
# and 1. The agent starts anywhere and sees only its row and column, so it has to learn its features. It is
# the PQN of the Atari notebooks, with the same chain and the same pairing, on two seeds. Its *score* is the
# exact value of its greedy policy at γ = .99, as a share of the optimal value.
#
# Mazes are not Atari. They can show how the method behaves, but nothing here is a verdict on the paper.

# %%
from s2l.analysis import maze_plots, maze_results, metrics, plots
from s2l.notebook import Notebook, say
from s2l.notebook.animation import show_value_animations
from s2l.studies import HORIZONS, RULES

# %% [markdown]
# ## Parameters
#
# As they stand, these read the runs that ship with the project. To test an idea, set `train = True` and
# `arms = {"mine": {"method": "s2l4", "discounts": [0.5, 0.8, 0.95, 0.99]}}`. It joins the animation and the
# figures after it, for [a cost](../docs/notebooks.md#the-cost-of-training) of about two minutes.
# [All the parameters](../docs/notebooks.md#parameters) work alike in every notebook.

# %% tags=["parameters"]
scale = "laptop"  # @param ["smoke", "laptop", "paper"]
train = None  # @param ["None", "True", "False"] {type:"raw"}
tasks = None  # @param {type:"raw"}
seeds = None  # @param {type:"raw"}
overrides = {}  # @param {type:"raw"}
arms = None  # @param {type:"raw"}
baseline = "base"  # @param {type:"string"}
fresh = False  # @param {type:"boolean"}
workspace = None  # @param {type:"raw"}

# %%
nb = Notebook("11_mazes", globals(), study="mazes")
runs, configs = nb.runs, nb.runs.configs()

# %% [markdown]
# ## Why not just use a short horizon?
#
# If short horizons give steadier targets, why not let one act? Because it wants something else. Here is one
# maze, solved exactly at each of S2L-4's discounts.

# %%
discounts = configs["s2l4"].discounts
nb.show_figure(
    "optimal",
    maze_plots.plot_optimal_policies(runs.tasks[0], discounts),
    f"{runs.tasks[0]}, solved by value iteration",
)
say(maze_results.describe_short_horizon(runs.tasks, discounts[0]))

# %% [markdown]
# **How to read it.** A brighter cell is worth more. At a low discount, value fades within a few steps, so the
# exit worth .6 captures the cells around it: those are the red arrows. At γ = .99 the longer walk pays. But
# there the picture is nearly flat, and a step towards the exit gains only 1%, so a small error in the values
# is enough to turn an arrow round. The short horizon has the contrast, and the long one has the right goal.
#
# ## Watch the chain learn
#
# S2L-4 learns all four pictures at once, from the same transitions. Each learner passes its features to the
# one on its right, and only the last one acts.

# %%
show_value_animations(nb)

# %% [markdown]
# **How to read it.** The top row is each learner's largest Q-value in every cell, and the bottom row is what
# it should be. Watch which learner settles first, and whether the walls appear in its values. The targets
# include exploratory actions, so some error can remain. This is one run; here is the mean of them all.

# %%
controls = [("base-reseeded", "base"), ("base-gamma90", "base")]
own = [(arm, "base" if arm == runs.baseline else runs.baseline) for arm in nb.own_arms]
scores = runs.pair(metrics.AUC, metrics.LAST_QUARTER, contrasts=[("s2l4", "base"), *controls, *own])
nb.figure("scores", maze_results.plot_scores, scores.common())
nb.describe(maze_results.describe_effects, scores)

# %% [markdown]
# **How to read it.** *Reseeded PQN* is PQN again with other seeds, so its distance from PQN is pure chance:
# the noise floor. *PQN at γ = .9* is the short horizon acting alone: however fast it learns, it aims at the
# imperfect policy above. AUC is the average score over training, and brackets hold a 95% interval of the
# paired difference.
#
# ## What holds still?
#
# **The paper** argues that short horizons give steadier targets, and that the stop-gradient lets a source's
# features follow those targets alone. Three controls each remove one ingredient. With *all γ = .99*, the
# sources are detached but not short. In *writable S2L-4*, they are short, but the longer horizons' losses
# rewrite them. *MDH-4* puts all four horizons on one shared trunk.

# %%
chains = ["s2l4", "s2l4-all99", "s2l4-writable", "mdh4", *nb.own_arms]
drifting = runs.pair(metrics.AUC, contrasts=[(arm, "base") for arm in chains])
nb.figure("drift", maze_results.plot_drift, drifting.common())

# %% [markdown]
# **How to read it.** Drift is how far something moves between two logged steps, on fixed states, so lower is
# steadier. Normalised drift divides that by the thing's size, which matters because a short horizon's targets
# are smaller. A learner's features include those that it received. PQN and MDH-4 have one set of features.
#
# The table tests those differences. Its raw and normalised drift are the *sources'* targets', as in
# [the Atari study](05_drift.ipynb), and its feature drift is the *behaviour learner's*.

# %%
drift_metrics = [metrics.drift("raw"), metrics.drift("normalised"), maze_results.FEATURE_DRIFT]
drift = runs.pair(*drift_metrics, contrasts=[("s2l4", arm) for arm in chains[1:]])
nb.table("drift-table", maze_results.tabulate_directions, drift)
nb.describe(maze_results.describe_directions, drift)

# %% [markdown]
# ## Whose features are they?
#
# A learner adds its source's features after *every* block, and those already hold all that the source has
# added. So the sums compound, and in a deep network the behaviour learner's own part could drown. We don't
# know the depth of the paper's network, which makes this [our largest guess](../docs/fidelity.md). The rule
# `last`, which transfers only after the final block, doesn't compound.

# %%
depth_contrasts = maze_results.list_depth_contrasts(configs, nb.own_arms)
depth = runs.pair(maze_results.OWN_SHARE, metrics.AUC, contrasts=depth_contrasts)
nb.figure("depth", maze_results.plot_depth, depth, configs=configs)
nb.describe(maze_results.describe_depth, depth, configs=configs)

# %% [markdown]
# **How to read it.** The behaviour learner's last features are the sum of a part that it computed and a part
# that it received. Its *own share* is the first part's mean square, over the two parts' total. Four equal,
# independent learners with one block would give 25%. With one block the two rules are the same runs.
#
# ## The paper's comparisons, on mazes
#
# Each row is a comparison that the paper makes on Atari, with the noise floor and the short horizon below.

# %%
reported = maze_results.list_reported_contrasts()
score_metrics = [metrics.AUC, metrics.SECOND_HALF, metrics.TERMINAL]
compared = runs.pair(*score_metrics, contrasts=[*reported, *controls, *own])
nb.figure("comparisons", maze_results.plot_comparisons, compared)
nb.describe(maze_results.describe_directions, compared)

# %% [markdown]
# **How to read it.** A dot is the mean over mazes, the ticks below it are the mazes, and right of zero the
# first method is ahead. With 20 mazes, the interval is a bootstrap over mazes and seeds; with fewer, it is
# Student's. The rows are not independent tests: most share the runs of S2L-4, so luck in those moves them
# all together. The terminal score, a mean of the last ten points, also covers much the same steps as the
# second-half AUC.

# %%
nb.table("comparisons-table", maze_results.tabulate_directions, compared)
nb.account(compared)

# %% [markdown]
# ## Which source, and which rule?
#
# Last, the two-learner agent with each source horizon of [Appendix B](09_horizons.ipynb), and with each of
# our [transfer rules](10_transfer_rules.ipynb). We know of no reported direction for these. `H = 10`, `add`
# and `last` are the same runs, since the network has one block. Among this many intervals, expect one to
# exclude zero by chance now and then.

# %%
variants = [(arm, runs.baseline) for arm in [*(f"H={h}" for h in HORIZONS), *RULES] if arm != runs.baseline]
nb.figure("variants", plots.forest, runs.pair(metrics.AUC, contrasts=[*variants, *controls, *own]))
