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
# # Does S2L help across the Atari suite?
#
# *Section 3.1, Figure 2, Appendices F and J*
#
# A value learner's features are shaped by targets that keep moving, and the longer its horizon, the further
# they move. S2L-4 trains three short-horizon learners beside the usual one and hands their features up the
# chain, detached. The agent still acts on its γ = .99 values alone. Does it play better?
#
# **The paper reports** a higher terminal score on 40 of 57 games, with a median gain of +.049 in
# human-normalised score (HNS): 36 games above +.01, 11 within ±.01 and 10 below −.01.
#
# **The design.** `s2l4` meets `base`, which is scaled PQN, in *pairs*. The two runs of a pair share their
# environment seeds, their exploration noise and the initial weights of the learner that acts. At `paper`
# scale each game has four pairs of 2.5M steps; at `laptop` scale, one pair of small networks and short
# runs.

# %%
from s2l.analysis import curves, metrics, plots, tables
from s2l.notebook import Notebook
from s2l.studies import DEVELOPMENT_GAMES

# %% [markdown]
# ## Parameters
#
# As they stand, these read the runs that ship with the project. To try other discounts, set `train = True`,
# `tasks = ["Breakout"]` and `arms = {"mine": {"method": "s2l4", "discounts": [0.8, 0.9, 0.95, 0.99]}}`: only
# the new arm trains, and it joins every figure. Check [the cost](../docs/notebooks.md#the-cost-of-training)
# before you train. [All the parameters](../docs/notebooks.md#parameters) work alike in every notebook.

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
nb = Notebook("02_atari57", globals(), study="atari57")

# %% [markdown]
# ## Game by game
#
# HNS is 0 for a random player and 1 for a human. A run's *terminal* HNS is the mean of its last ten log
# points, and a game's effect is the median of its paired differences. A game can't be scored if no episode
# of it ends within the run, so such pairs are listed and left out.

# %%
terminal = nb.runs.pair(metrics.TERMINAL)
nb.account(terminal)

# %%
nb.figure("figure2", plots.sorted_effects, terminal, band=0.01)
nb.describe(tables.in_words, terminal, across="median")

# %% [markdown]
# **How to read it.** Each bar is a game, and dots mark its seeds where it has several. The axis is linear
# inside the grey ±.01 band and logarithmic outside, since a few games move a hundred times more than the
# rest. With one seed a single bar is mostly noise: the evidence is in the balance of the whole row.

# %%
nb.scorecard()

# %% [markdown]
# The paper developed the method on five games and reports the other 52 apart. We don't know its five, so
# the second row leaves out ours, the Atari-5 subset.

# %%
nb.table("counts", tables.suite, terminal, band=0.01, development=DEVELOPMENT_GAMES)

# %%
nb.table("games", tables.per_task, terminal)

# %% [markdown]
# ## The suite as a whole
#
# A mean of HNS is ruled by a few games with huge scores, and a median ignores nearly all of them. The
# interquartile mean (IQM) lies between the two. These intervals describe each method alone, and most of
# their width comes from how much games differ, so they can overlap even when the paired effect above is
# clear.

# %%
nb.table("aggregates", tables.aggregates, terminal.common())

# %%
nb.figure("profiles", plots.profiles, terminal.common())

# %% [markdown]
# **How to read it.** For each score τ, the curve gives the share of runs that end above it. Where one curve
# lies above the other, that method is better at that level of play.
#
# ## Is it worth four learners?
#
# The paper compares methods for equal experience. But S2L-4 trains four networks, so the right panel draws
# the same curves against the time that the runs took. Times depend on the machine, and on what else it was
# doing.

# %%
nb.figure("steps-and-time", curves.by_steps_and_time, terminal.common(), across="median")

# %%
nb.figure("curves", curves.per_task, terminal)

# %% [markdown]
# ## Seed by seed
#
# The area under the curve (AUC) is a run's average HNS over all of training, so it rewards learning early
# as well as ending high. Here is its difference in every pair, as in Appendix J.

# %%
area = nb.runs.pair(metrics.AUC)
nb.describe(tables.in_words, area, across="median")
nb.table("seeds", tables.per_seed, area)
