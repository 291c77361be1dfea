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
# # Does S2L help an actor-critic, and when?
#
# *Section 3.2, Figure 3, Tables 1, 2 and 13, Appendix H*
#
# In continuous control the chain is made of four critics. Each learns from its own one-step target and
# passes its features on, detached. The actor climbs the last critic alone, though its gradient with respect
# to the action runs back through all four.
#
# **The paper reports** that S2L-4 starts slower and ends higher. Its mean difference in return is −12.71
# over the first half of a million steps, +27.03 over the second half and +39.09 at the end, where 465 of
# 720 pairs improve. It also keeps its return better late in training, and varies less between seeds.
#
# **The design.** `s2l4` meets `base`, which is SimBa, under SAC and DDPG, each with AdamW and with Kron.
# The `paper` grid has four hard tasks, nine network sizes and five seeds. The `laptop` grid has four easy
# tasks, one small size and three seeds, and stops long before a million steps. Its halves are therefore not
# the paper's halves, and the scorecard gives them no verdict.

# %%
from s2l.analysis import curves, metrics, tables
from s2l.notebook import Notebook

# %% [markdown]
# ## Parameters
#
# As they stand, these read the runs that ship with the project. For a quick experiment of your own, set
# `train = True`, `tasks = ["reacher-easy"]`, `seeds = [0]` and `overrides = {"algorithm": "sac"}`. Check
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
nb = Notebook("03_control", globals(), study="control")

# %% [markdown]
# ## The design in full
#
# These settings are read from the runs' own configs, for the first cell of the grid. The other cells change
# the algorithm, the optimiser with its learning rate, and the size.

# %%
nb.show_table("table13-grid", tables.grid(nb.runs), f"{nb.scale} scale")
nb.show_table("table13-settings", tables.settings(nb.runs.configs()), f"{nb.scale} scale")

# %% [markdown]
# ## The difference over training
#
# A pair counts only if both of its runs reached the budget with every evaluation.

# %%
phases = nb.runs.pair(metrics.FIRST_HALF, metrics.SECOND_HALF, metrics.LAST_QUARTER, metrics.ENDPOINT)
nb.account(phases)

# %%
nb.figure("figure3", curves.differences, phases)
nb.describe(tables.in_words, phases.where(metric="endpoint"))

# %% [markdown]
# **How to read it.** Above zero, the arm is ahead of its baseline. Thin lines are tasks, the thick line is
# their mean, and the band is its 95% interval at each step. The interval is clustered by task: pairs on one
# task share its quirks, so hundreds of them still amount to only four independent pieces of evidence.

# %%
nb.figure("curves", curves.per_task, phases)

# %% [markdown]
# Each line is the mean over a task's seeds and cells, and the shading spans their quartiles.
#
# ## Is it the same everywhere?
#
# The paper finds the same pattern in every subgroup: behind in the first half, ahead at the end. An AUC
# here is the average return over that part of training. Intervals and counts are for the endpoint, and a
# single task has only the bootstrap over its own pairs.

# %%
nb.table("table1", tables.subgroups, phases)
nb.describe(tables.late_gains, phases)

# %% [markdown]
# ## Is what was learned kept?
#
# Four measures describe the second half of each curve, and lower is steadier in all of them. The names are
# the paper's and the formulas ours. A run that never learns is steady too, so read them beside the returns
# above.
#
# | Measure | Between evaluations |
# |:--|:--|
# | local fluctuation | the mean size of a change |
# | maximum drawdown | the largest fall from an earlier peak |
# | sum of falls | all the decreases, added up |
# | worst single fall | the largest decrease |

# %%
nb.table("table2", tables.effects, nb.runs.pair(*metrics.DYNAMICS), side=-1)

# %% [markdown]
# ## Do seeds agree more?
#
# Within each configuration (a task, algorithm, optimiser and size) we take the median absolute deviation
# (MAD) over seeds. The paper reports 31.79 against 35.21 for the endpoint, and 35.97 against 46.21 for the
# second half.

# %%
nb.table("mad", tables.spread, phases.where(metric=["endpoint", "second-half AUC"]))

# %% [markdown]
# ## Beside the paper

# %%
nb.scorecard()
