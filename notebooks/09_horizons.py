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
# # How short should the short horizon be?
#
# *Appendix B, Table 7*
#
# A source with a very short horizon has steady targets, but may see too little of the future to learn
# anything that the receiver needs. One with a long horizon sees what the receiver sees, and drifts as much.
# This study looks for the best point between them, with a single source.
#
# **The paper** tries seven horizons, H = 4, 8, 10, 16, 32, 64 and 100, with a source discount of γ = 1 −
# 1/H, on five development games and four seeds. It picks one for each game and one for all. Our summary of
# it doesn't say which won, so there is no reported value to set beside ours.
#
# **The design.** Each arm is `s2l2` with one of those sources, paired with `base`. At H = 100 the source
# has the receiver's own discount, and H = 10 is the `s2l2` of the other notebooks. The `laptop` grid has
# one fresh seed on the [five games](../docs/fidelity.md#the-five-games) where `base` gained most, in
# place of the development games.

# %%
from s2l.analysis import curves, metrics, plots, tables
from s2l.notebook import Notebook

# %% [markdown]
# ## Parameters
#
# As they stand, these read the runs that ship with the project. To try a shorter horizon still, set
# `train = True` and `arms = {"H=2": {"method": "s2l2", "discounts": [0.5, 0.99]}}`. Check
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
nb = Notebook("09_horizons", globals(), study="horizons")

# %% [markdown]
# ## The configuration
#
# The two-learner agent, read from its config. The arms differ only in the first of its discounts.

# %%
nb.show_table("table7", tables.settings({"s2l2": nb.runs.configs()["H=10"]}), f"{nb.scale} scale")

# %% [markdown]
# ## Which horizon is best?
#
# The paper selects by SNI, which our summary doesn't spell out. We take it to be the symmetric normalised
# improvement in the average raw return over training, for an arm's A and its baseline's B:
#
# $$\mathrm{SNI} = \frac{A - B}{(|A| + |B|) / 2}$$
#
# It lies between −2 and 2 whatever the game's scale, and +0.1 is a gain of about 10%.

# %%
improvement = nb.runs.pair(metrics.RETURN_AUC).as_sni()
nb.account(improvement)

# %%
nb.figure("sni", plots.heatmap, improvement.common())

# %% [markdown]
# **How to read it.** A cell is the median SNI over a game's seeds, and the last row is the median over all
# pairs. Blue beats the baseline. The outlined cell is its row's choice. Only games and seeds that every arm
# has finished are ranked.

# %%
nb.table("selection", tables.selection, improvement.common())

# %% [markdown]
# ## How sure is the choice?
#
# The best of seven noisy numbers looks good even when all seven arms are equal, so a chosen cell overstates
# its gain. These intervals involve no choice. If they overlap widely, the data doesn't single out a
# horizon.

# %%
nb.figure("intervals", plots.forest, improvement)

# %%
nb.figure("curves", curves.per_task, improvement)
