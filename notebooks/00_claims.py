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
# # Do the paper's claims hold?
#
# *Short-to-Long* (S2L) gives a long-horizon value learner the features of short-horizon ones, through
# connections that pass no gradient. The paper reports gains in Atari, in online control and in offline
# control, and backs its design with ablations, measurements of target drift, and a little theory.
#
# This notebook sets each of those claims beside what our runs give. We work from a summary of the paper and
# not from the authors' code, so [some settings are our own](../docs/fidelity.md).

# %%
from s2l.analysis import claims
from s2l.method import theory
from s2l.notebook import Notebook, say

# %% [markdown]
# ## Parameters
#
# As they stand, these read the runs that ship with the project. `scale = "paper"` asks for the paper's own
# protocols, and `train = True` trains whatever is missing, here for every study at once. Check
# [the cost](../docs/notebooks.md#the-cost-of-training) before you train: the `paper` grids need a GPU
# cluster. [All the parameters](../docs/notebooks.md#parameters) work alike in every notebook.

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
nb = Notebook("00_claims", globals())

# %% [markdown]
# ## The main claims

# %%
card = nb.claims(theory.checks())
nb.show_main_claims(card)

# %% [markdown]
# **How to read it.** Each row has the effect that the paper reports and our estimate, with its 95% interval,
# on one axis. A row names its scale and its number of pairs, and shows how far the baseline itself learned
# there. A scale on which the baseline learns less than the reported gain does not test that claim.
#
# ## How a claim is judged
#
# Each claim becomes one signed statistic: a difference between two methods, taken within a seed, reduced to
# one effect for each task, and averaged over tasks. Only its sign is judged. The paper's magnitudes and
# counts are shown, but a small network trained briefly has no reason to match them.
#
# | Verdict | Meaning |
# |:--|:--|
# | agrees | Our 95% interval lies wholly on the paper's side of zero, or the numerical check passes |
# | disagrees | It lies wholly on the other side, or the check fails |
# | inconclusive | It includes zero, there are fewer than three tasks, or over 5% of the pairs diverged |
# | not run | There are no pairs, or they don't test the claim as the paper states it |
#
# The control claims describe training to a million steps, and the paper itself has S2L *behind* early on. A
# shorter run can neither support nor contradict them, so its value is shown with no verdict.

# %%
say(claims.in_words(card))

# %%
nb.scorecard(card, drawn=True)

# %% [markdown]
# **How to read it.** A dot is our estimate and its line the 95% interval. Every row is turned so that the
# paper's side is on the right. Units differ from row to row, so each has its own scale: what counts is
# whether the line crosses zero, and lengths can't be compared. Hollow dots carry no verdict.
#
# ## The numbers
#
# *In favour* counts the tasks, or the pairs where the paper counts pairs, whose difference has the paper's
# sign. Below 20 tasks the verdict uses Student's interval, since the bootstrap beside it is too narrow
# there.

# %%
nb.scorecard(card)

# %% [markdown]
# ## What would decide it
#
# If the paper's win rates are the true ones, a two-sided sign test at the 5% level detects them with 80%
# probability at these sample sizes. The cost is shown where both arms have been timed at `paper` scale.

# %%
nb.show_required_pairs()

# %% [markdown]
# ## What this can and cannot tell you
#
# - A verdict holds at the scale that it names. Only a complete `paper` grid is a reproduction: agreement at
#   `laptop` scale says that an effect also appears in small, short runs, and disagreement that it doesn't.
# - *Inconclusive* is not *no effect*. With five games and one seed, only a large and consistent effect can
#   show. At `laptop` scale, drift, the ablations and the shared trunk all rest on the same
#   [five games](../docs/fidelity.md#the-five-games), those where `base` gained most.
# - The rows share runs, and their intervals are not corrected for their number. Among dozens of claims, one
#   or two may cross the line by chance.
#
# [The statistics](../docs/statistics.md) has the details, and each of the other notebooks takes one
# section.
