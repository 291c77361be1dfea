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
# # How should features be handed over?
#
# *Appendices C and D, Table 8*
#
# S2L simply adds the source's activations to the receiver's. That could be too blunt: the two may differ in
# size, and the receiver might do better with fewer of them. This study changes what is added, and nothing
# else.
#
# **The paper** compares several rules on the two-learner agent, none with parameters of its own, by the
# geometric mean over seeds of their return against scaled PQN's. Our summary of it gives neither the rules
# nor the values. These four are therefore our own, and there is no reported number to set beside them.
#
# | Rule | What the receiver adds to its own features *u* |
# |:--|:--|
# | `add` | the source's features *h*, after every block: the paper's method |
# | `last` | *h*, after the last block only |
# | `matched` | *h*, rescaled to the root mean square of *u* |
# | `capped` | *h*, scaled down if it is larger than *u*, but never up |
#
# **The design.** Each arm is `s2l2` with one rule, paired with `base`, which is also what a fifth rule,
# `none`, comes to. The `paper` grid has the five development games and four seeds; `laptop` has one fresh
# seed on the [five games](../docs/fidelity.md#the-five-games) where `base` gained most.

# %%
from s2l.analysis import curves, metrics, plots, tables
from s2l.notebook import Notebook, say

# %% [markdown]
# ## Parameters
#
# As they stand, these read the runs that ship with the project. `baseline = "add"` compares the other rules
# with the paper's. For a tighter cap, set `train = True` and
# `arms = {"cap 0.5": {"method": "s2l2", "rule": "capped", "cap": 0.5}}`. Check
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
nb = Notebook("10_transfer_rules", globals(), study="transfer-rules")

# %% [markdown]
# ## The arms

# %%
configs = nb.runs.configs()
nb.show_table("arms", tables.networks(configs), f"{nb.scale} scale")
if configs["last"] == configs["add"]:
    say("These networks have one block, so `last` is `add`, and the two arms are the same runs.")

# %% [markdown]
# ## Each rule against the baseline
#
# AUC is the average raw return over training. A cell is the geometric mean, over seeds, of the rule's AUC
# divided by the baseline's, so 1.10 is a gain of 10%. A ratio means nothing unless both are positive, and
# in a game with negative scores it is shown as undefined.

# %%
area = nb.runs.pair(metrics.RETURN_AUC)
nb.account(area)
nb.table("table8", tables.geometric_ratios, area)

# %% [markdown]
# ## Are the rules really different?
#
# To include every game, and to put an interval on each rule, we use the symmetric normalised improvement
# (SNI) of `09_horizons`: the difference of two AUCs over their mean size.

# %%
nb.figure("intervals", plots.forest, area.as_sni())

# %% [markdown]
# **How to read it.** A dot is the mean over games, its line the 95% interval, and the ticks below are the
# games. Right of zero, the rule beats the baseline.

# %%
nb.table("intervals-table", tables.effects, area.as_sni())

# %%
nb.figure("curves", curves.per_task, area)
