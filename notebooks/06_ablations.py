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
# # Which parts of S2L matter?
#
# *Section 4.3, Appendix F, Table 11*
#
# S2L-4 differs from its baseline in four ways at once. It transfers features, its sources have short
# horizons, its connections are detached, and it has four times the parameters. Each control below takes
# away one of the first three, or keeps only the last.
#
# | Control | What it asks | The paper reports that S2L-4 leads by |
# |:--|:--|:--|
# | `base`: no transfer | Do the features help at all? | .0797 in AUC |
# | `s2l4-all99`: every discount .99 | Would any three extra learners do? | .0652 in AUC |
# | `s2l4-writable`: no stop-gradient | Must sources be shielded? | .0731 in AUC, .1530 in the second half |
# | `base-wide`: one network, as large | Is it only capacity? | .1260 at the end |
#
# **The design.** Without transfer, nothing that the sources do can reach the learner that acts, which then
# *is* `base`. So the `base` runs serve as that control, and no time goes on sources that nobody reads. The
# `paper` grid has 57 games and four seeds. The `laptop` grid has one fresh seed on the
# [five games](../docs/fidelity.md#the-five-games) where `base` gained most.

# %%
from s2l.analysis import curves, metrics, plots, tables
from s2l.notebook import Notebook

# %% [markdown]
# ## Parameters
#
# As they stand, these read the runs that ship with the project. To add a control of your own, set
# `train = True` and, say, `arms = {"half-width": {"method": "s2l4", "width": 64}}`. Check
# [the cost](../docs/notebooks.md#the-cost-of-training) before you train.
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
nb = Notebook("06_ablations", globals(), study="ablations")

# %% [markdown]
# ## The arms

# %%
nb.show_table("arms", tables.networks(nb.runs.configs()), f"{nb.scale} scale")

# %% [markdown]
# ## S2L-4 against each control
#
# Scores are human-normalised (HNS). AUC is a run's average over training, and *terminal* the mean of its
# last ten log points. A game's effect is the median of its paired differences.

# %%
measures = metrics.AUC, metrics.SECOND_HALF, metrics.TERMINAL
controls = "base", "s2l4-all99", "s2l4-writable", "base-wide", *nb.own_arms
four = nb.runs.pair(*measures, contrasts=[("s2l4", control) for control in controls])
nb.account(four)

# %%
nb.figure("controls", plots.forest, four)

# %% [markdown]
# **How to read it.** A dot is the mean effect over games, its line the 95% interval, and the ticks below
# are the games. Right of zero, S2L-4 beats that control, so the part that the control lacks was doing some
# good.

# %%
nb.table("controls-table", tables.effects, four)

# %% [markdown]
# ## Detaching, with only two learners
#
# One source and one receiver make the plainest test of the stop-gradient. The paper runs it on the 52 games
# that it didn't develop on, and reports that detaching wins on 42, with an AUC gain of +.0817 in the mean
# and +.0082 in the median. At `laptop` scale the same five games as above stand in for those 52.

# %%
two = nb.runs.pair(*measures, contrasts=[("s2l2", "s2l2-writable")])
nb.account(two)
nb.table("table11", tables.effects, two)
nb.describe(tables.in_words, two.where(metric="AUC"), across="median")

# %% [markdown]
# ## Every arm against the baseline
#
# The same runs from the other side: does each variant beat the baseline at all?

# %%
everything = nb.runs.pair(*measures)
nb.figure("against-baseline", plots.forest, everything)
nb.table("against-baseline-table", tables.effects, everything)

# %%
nb.figure("steps-and-time", curves.by_steps_and_time, everything.where(metric="AUC").common(), across="mean")

# %% [markdown]
# **How to read it.** Zero is a random player's score. At `laptop` scale VideoPinball stays far below it, and
# pulls every mean down. Times depend on the machine and on what else it was doing: for the shipped runs,
# trust no difference under a factor of two.

# %% [markdown]
# ## Beside the paper

# %%
nb.scorecard()
