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
# # What is Short-to-Long?
#
# *Section 2, Figure 1*
#
# An agent that plans far ahead needs a discount near 1, and the value targets of such a discount keep moving
# as it learns. A smaller discount gives steadier targets, but changes what the agent wants. Short-to-Long
# (S2L) takes the *features* from short horizons and the *objective* from the long one.
#
# This notebook draws the method, adds it to a small network, checks that the learners are isolated, and ends
# with a first pair of agents: ours, or one that you train while you watch.

# %%
import flax.linen as nn
import jax
import numpy as np

import s2l
from s2l.analysis import curves, method_plots, metrics
from s2l.first_pair import FirstPair, describe_scores
from s2l.notebook import Page, say
from s2l.parameters import read_parameters
from s2l.records.workspace import Workspace

# %% [markdown]
# ## Parameters
#
# These concern the last section alone, which shows a pair that ships with the project. Set `train = True` to
# train your own in a few minutes ([the cost](../docs/notebooks.md#the-cost-of-training)), and
# `tasks = ["Breakout"]`, say, for another game.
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
read_parameters(globals())
page = Page("01_method", Workspace(workspace))

# %% [markdown]
# ## The chain
#
# K learners see the same transitions and share nothing else: each has its own parameters, optimiser, targets
# and discount. They stand in order of horizon. If $u_k$ is the output of a residual block of learner $k$,
# what it passes to its next block, and to the next learner, is
#
# $$h_1 = u_1, \qquad h_k = u_k + \operatorname{sg}(h_{k-1}),$$
#
# where sg, the stop-gradient, keeps the value and drops the derivative. There is no gate and no projection.
# Only the last learner, the *behaviour learner*, chooses actions, and it keeps the usual γ = .99. The three
# shorter discounts are [our choice](../docs/fidelity.md).

# %%
discounts = (0.9, 0.95, 0.98, 0.99)
page.show_figure("figure1", method_plots.chain(discounts), "our drawing of the method, with two blocks")

# %% [markdown]
# **How to read it.** Each row is a whole value network. Features flow right and down. A loss's gradient flows
# left along its own row, and can't climb a dashed arrow.
#
# ## S2L in your own network
#
# Write the network for one learner, as you would anyway, and wrap each block's output in `s2l.link`. Then
# `s2l.Chain` makes the copies and joins them. Our own agents are built in the same way.


# %%
class QNetwork(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.Dense(16)(x)
        for _ in range(2):
            x = s2l.link(x + nn.Dense(16)(nn.relu(x)))  # 1. mark the transfer points
        return nn.Dense(3)(x)


chain = s2l.Chain(QNetwork(), learners=len(discounts))  # 2. chain the learners

# %%
observations = np.random.RandomState(0).normal(size=(32, 16))
variables = chain.init(jax.random.key(0), observations)
q = jax.jit(chain.apply)(variables, observations)
actions = q[-1].argmax(-1)  # 3. act on the last learner alone
say(f"The Q-values have shape {q.shape}: learners, observations, actions.")

# %% [markdown]
# To train it, give learner $k$ a target from its own values and discount, sum the losses, and clip each
# learner's gradient separately. [S2L in your own agent](../docs/own-agent.md) has the whole update, and the
# one exception that an actor needs.
#
# ## Are the learners isolated?
#
# **The paper states** that a learner's loss has no gradient in its sources' parameters. So take the gradient
# of every loss in every learner's parameters, once as built and once without the stop-gradient. Any loss
# will do, so this one is a stand-in that ignores the discounts: the pattern counts, and the sizes don't.

# %%
detached = np.asarray(s2l.gradient_matrix(chain, variables, observations))
writable = np.asarray(s2l.gradient_matrix(chain.clone(detach=False), variables, observations))
matrices = {"detached: S2L": detached, "writable: no stop-gradient": writable}
page.show_figure("gradients", method_plots.gradients(matrices, discounts), "gradient norms at initialisation")

# %%
own = np.eye(len(discounts), dtype=bool)
assert detached[own].all() and not detached[~own].any(), "A loss reaches another learner, or misses its own."
say(
    f"Of the {(~own).sum()} gradients between different learners, {np.count_nonzero(detached[~own])} are "
    f"non-zero when detached, and {np.count_nonzero(writable[~own])} when writable."
)

# %% [markdown]
# **How to read it.** A row is a loss and a column is a learner's parameters; a white cell is exactly zero.
# Both chains compute the same values. But in the writable one, the long-horizon loss in the bottom row also
# rewrites every source, whose features then no longer follow their own, steadier targets. Put your network
# in place of `QNetwork`, and the same assertion checks it.
#
# ## Your first pair
#
# Every comparison in this project is made of *pairs*: `base`, a single learner, and `s2l4`, the chain, with
# the same environment seeds, the same exploration noise and the same initial behaviour learner. Here is one
# short pair on an Atari game. If you train it yourself, the curves grow as you watch, and if you stop it, it
# continues from there the next time.

# %%
nb = FirstPair("01_method", globals())

# %%
pair = nb.runs.pair(metrics.ENDPOINT)
nb.figure("first-pair", curves.per_task, pair)
nb.describe(describe_scores, pair)

# %%
nb.clip()

# %% [markdown]
# **How to read it.** A point is the mean score of the latest 20 games, and the clip is `s2l4` at the end of
# its run. One short pair shows the code at work. It can't show which method is better, since another
# seed may well reverse the order. For that, see [all 57 games](02_atari57.ipynb). To see why it might work,
# read [the theory](04_theory.ipynb), or watch each learner's values form in [the mazes](11_mazes.ipynb).
