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
# # Does S2L help when the data is fixed?
#
# *Section 5, Table 6, Appendix I*
#
# Online, better features could help indirectly, by leading the agent to better experience. Offline there is
# no such route: both methods see the same transitions in the same order, and only the learning differs.
#
# **The paper reports** a gain of +3.39 in normalised score, averaged over training and over nine Minari
# datasets, with a 95% bootstrap interval of [+.17, +7.65]. Six of the nine datasets have a positive mean.
#
# **The design.** TD3+BC with SimBa critics learns HalfCheetah, Hopper and Walker2d from simple, medium and
# expert data. In `s2l4` each twin critic is a chain of four, and a transferred feature is capped at the
# size of the one that it joins, which is our reading of the paper's activation capping. Without transfer
# the chain is `base`.
#
# **The `laptop` datasets are not the paper's.** They are *local* ones, named `s2l-local/…`: smaller, and
# collected by our own policies at three stages of training, so their "expert" is only the best of those
# three.

# %%
from s2l.analysis import curves, metrics, plots, tables
from s2l.notebook import Notebook

# %% [markdown]
# ## Parameters
#
# As they stand, these read the runs that ship with the project. `official = True` switches to the paper's
# nine datasets, which `scale = "paper"` always uses. They are downloaded when training first needs them.
# `tasks` takes any Minari dataset with continuous actions. Check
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
official = False  # @param {type:"boolean"}
workspace = None  # @param {type:"raw"}

# %%
nb = Notebook("08_offline", globals(), study="offline")

# %% [markdown]
# ## Dataset by dataset
#
# Scores are normalised with D4RL's references, 0 for a random policy and 100 for its expert, since these
# datasets carry none of their own. AUC is the average score over training. Each cell is the mean paired
# difference in AUC, with the number of seeds where it is positive in parentheses.

# %%
area = nb.runs.pair(metrics.AUC)
nb.account(area)
nb.table("table6", tables.gains_by_dataset, area)

# %%
nb.figure("effects", plots.sorted_effects, area)

# %% [markdown]
# **How to read it.** Each bar is a dataset's mean difference, and the dots are its seeds. Where the dots
# lie on both sides of zero, the bar's sign could easily change with more of them.
#
# ## Over all datasets
#
# The *macro* AUC gives each dataset equal weight. The paper's interval is a hierarchical bootstrap, over
# datasets and then seeds, so compare it with our `bootstrap` column. With so few datasets that interval is
# too narrow, and our verdict uses Student's instead.

# %%
nb.table("macro", tables.effects, area)
nb.describe(tables.in_words, area)

# %% [markdown]
# Could one dataset be carrying the mean? Here it is again, without each in turn.

# %%
nb.table("leave-one-out", tables.leave_one_out, area)

# %% [markdown]
# ## The learning curves
#
# Each line is the mean over seeds, and the shading spans their quartiles.

# %%
nb.figure("curves", curves.per_task, area, column="score")

# %% [markdown]
# ## Beside the paper

# %%
nb.scorecard()
