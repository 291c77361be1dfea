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
# # Do short horizons give steadier targets?
#
# *Section 4.1, Table 3, Appendix G*
#
# A Q(λ) target is built from the learner's own predictions, so it moves whenever they do. In theory a
# smaller discount passes on less of that movement (`04_theory`). Here we measure it during real training.
#
# **The paper reports** that mixed discounts lower the sources' target drift, raw and normalised, in all 64
# paired runs and all 16 games, at every source and on both kinds of trajectory.
#
# **The design.** `s2l4` meets `s2l4-all99`, the same four networks with every discount at .99. For each
# game we fix two sets of trajectories, or *strata*: one played at random and one by a trained `base` agent.
# At the start and at each log point, every learner recomputes its targets on them. The trajectories never
# change, so whatever moves is the learner. Probing leaves training exactly as it would have been.

# %%
from s2l.analysis import curves, metrics, plots, tables
from s2l.analysis.runs import DRIFT_PARTS
from s2l.notebook import Notebook

# %% [markdown]
# ## Parameters
#
# As they stand, these read the runs that ship with the project: at `laptop` scale, one fresh seed on the
# [five games](../docs/fidelity.md#the-five-games) where `base` gained most. The baseline here is
# `s2l4-all99`, because `base` has no sources to measure. Any arm that you add is probed too. Check
# [the cost](../docs/notebooks.md#the-cost-of-training) before you train.
# [All the parameters](../docs/notebooks.md#parameters) work alike in every notebook.

# %% tags=["parameters"]
scale = "laptop"  # @param ["smoke", "laptop", "paper"]
train = None  # @param ["None", "True", "False"] {type:"raw"}
tasks = None  # @param {type:"raw"}
seeds = None  # @param {type:"raw"}
overrides = {}  # @param {type:"raw"}
arms = None  # @param {type:"raw"}
baseline = "s2l4-all99"  # @param {type:"string"}
fresh = False  # @param {type:"boolean"}
workspace = None  # @param {type:"raw"}

# %%
nb = Notebook("05_drift", globals(), study="drift")

# %% [markdown]
# ## How far do the sources' targets move?
#
# *Raw* drift is the root mean square (RMS) change of the targets between two neighbouring landmarks. Short
# horizons have smaller values, which alone would make their changes smaller, so *normalised* drift divides
# by the targets' own RMS. It is the harder test. Both are averaged over training, the two strata and the
# three sources. These definitions are ours: the paper may normalise in another way.

# %%
drift = nb.runs.pair(metrics.drift("raw"), metrics.drift("normalised"))
nb.account(drift)
nb.table("table3", tables.effects, drift, side=-1)

# %%
nb.figure("over-training", curves.drift, drift.common())

# %% [markdown]
# **How to read it.** Each point is the drift since the previous landmark, averaged over games, and lower is
# steadier. On a logarithmic axis, a constant gap between the lines is a constant ratio.
#
# ## At every source, and in both strata?
#
# Source 1 has the shortest horizon in `s2l4` and source 3 the longest. The behaviour learner has γ = .99 in
# both arms and is no part of the claim: its rows show whether steadier sources also steady the learner that
# they feed.

# %%
parts = [*DRIFT_PARTS, "behaviour learner"]
apart = nb.runs.pair(*(metrics.drift(kind, part) for kind in ("raw", "normalised") for part in parts))
nb.figure("sources-and-strata", plots.ratios, apart)

# %% [markdown]
# **How to read it.** Each tick is one pair, and the dot is their geometric mean. Left of the line at 1, the
# arm's targets drift less than the baseline's.

# %%
nb.table("sources-and-strata-table", tables.effects, apart, side=-1)

# %% [markdown]
# ## Beside the paper
#
# Lower drift is the mechanism that the paper proposes, and not itself a better score. `06_ablations` asks
# whether the same two arms differ in how well they play.

# %%
nb.scorecard()
