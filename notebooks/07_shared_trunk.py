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
# # Why not one network with four heads?
#
# *Section 4.4, Figure 4*
#
# There is a cheaper way to learn from several horizons: give one trunk a head for each discount, as Fedus
# and others did in 2019. Every head's loss then trains the same features, the longest horizon's included.
# S2L pays for four networks so that this can't happen. Is that worth it?
#
# **The paper reports** that S2L-4 leads the shared trunk, MDH-4, on all four of its metrics. Widened to the
# same number of parameters, MDH-4 still ends lower, at a mean human-normalised score (HNS) of 1.0286
# against 1.0648.
#
# **The design.** `mdh4` has S2L-4's discounts and acts on its .99 head. It takes the mean of its four
# losses, with one gradient clip and one optimiser. So it differs from `s2l4` in those respects too, and the
# comparison is of two whole designs. The `paper` grid has 57 games and four seeds, and the `laptop` grid
# one fresh seed on the [five games](../docs/fidelity.md#the-five-games) where `base` gained most.

# %%
from s2l.analysis import curves, metrics, plots, tables
from s2l.notebook import Notebook

# %% [markdown]
# ## Parameters
#
# As they stand, these read the runs that ship with the project. To try a trunk with only two heads, set
# `train = True` and `arms = {"mdh2": {"method": "mdh4", "discounts": [0.9, 0.99]}}`. Check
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
nb = Notebook("07_shared_trunk", globals(), study="shared-trunk")

# %% [markdown]
# ## The arms
#
# The width of `mdh4-wide` is computed for each game, as the one that comes nearest to S2L-4's parameter
# count.

# %%
nb.show_table("arms", tables.networks(nb.runs.configs()), f"{nb.scale} scale")

# %% [markdown]
# ## Separate learners against a shared trunk
#
# We don't know the paper's four metrics. Ours are the terminal score, in the mean and in the median over
# games, and the average score (AUC) over all of training and over its second half.

# %%
measures = metrics.TERMINAL, metrics.AUC, metrics.SECOND_HALF
rivals = "mdh4", "mdh4-wide", *nb.own_arms
trunks = nb.runs.pair(*measures, contrasts=[("s2l4", rival) for rival in rivals])
nb.account(trunks)

# %%
nb.figure("figure4", plots.forest, trunks)
nb.describe(tables.in_words, trunks.where(metric="terminal"), across="median")

# %% [markdown]
# **How to read it.** A dot is the mean effect over games, its line the 95% interval, and the ticks below
# are the games. Right of zero, separate learners do better. A lead in the first row but not in the second
# would point to capacity, and not to isolation.

# %%
nb.table("figure4-table", tables.effects, trunks)

# %% [markdown]
# ## What does each design buy, and at what price?
#
# Extra heads cost almost nothing, while extra networks cost time. Here all the arms run beside the
# baseline, first for equal experience and then for equal time on the machine that trained them.

# %%
everything = nb.runs.pair(*measures)
nb.figure("steps-and-time", curves.by_steps_and_time, everything.where(metric="AUC").common(), across="mean")
nb.table("against-baseline", tables.effects, everything)

# %%
nb.table("aggregates", tables.aggregates, everything.where(metric="terminal").common())

# %% [markdown]
# ## Beside the paper

# %%
nb.scorecard()
