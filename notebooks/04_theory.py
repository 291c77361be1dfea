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
# # Why short horizons, and why detach them?
#
# *Sections 4.1 and 4.2, Appendix A*
#
# A value learner chases a target made from its own predictions. The paper argues that a short horizon makes
# that target steadier, and that a long-horizon loss, if it may write to shared features, dominates them.
#
# **The paper reports** that a change 32 steps away reaches the target 21.1 times less at γ = .9 than at
# γ = .99; that its bound on such changes is sharp; and that a shared feature's update contracts exactly when
# $0 < \eta K_W < 2$.
#
# **The design.** Nothing is trained here. Each formula is held against a measurement: of the very function
# that computes our Atari agents' targets, or of a small model's numerical update.

# %%
import pandas as pd

from s2l.analysis import claims, theory_plots
from s2l.method import theory
from s2l.notebook import Page, say
from s2l.parameters import read_parameters
from s2l.records.workspace import Workspace

# %% tags=["parameters"]
workspace = None  # @param {type:"raw"}

# %% [markdown]
# These are S2L-4's discounts, with the λ and the rollout length of Atari. Edit them to try others:
# the figures then go to `figures/custom/`.

# %%
read_parameters(globals())
page = Page("04_theory", Workspace(workspace))

discounts, trace, steps = (0.9, 0.95, 0.98, 0.99), 0.65, 32
caption = f"computed, no runs · λ = {trace}, rollouts of {steps} steps"

# %% [markdown]
# ## How far does a change travel?
#
# The Q(λ) return is built backwards from the end of a rollout, with $V = \max_a Q$:
#
# $$G_t = r_t + \gamma \left[ (1 - \lambda) V_{t+1} + \lambda G_{t+1} \right], \qquad G_n = V_n.$$
#
# The value $k$ steps ahead therefore enters with a weight proportional to $\gamma^k$. To measure it, we
# change one value at a time and see how far the return moves.

# %%
weights = theory.measured_weights(discounts, trace, steps)
page.show_figure("weights", theory_plots.weights(discounts, weights), caption)

# %% [markdown]
# **How to read it.** Each curve is one discount's weight divided by the shortest horizon's: dots are
# measured, and lines are the formula. λ cancels in this ratio, which hides how small it makes all the distant
# weights. The next figure adds them up.
#
# ## The bound
#
# If no value changes by more than δ, an $n$-step return changes by at most $c_n \delta$, where
#
# $$c_n(\gamma, \lambda) = (1 - \lambda) \sum_{k=1}^{n-1} \gamma^k \lambda^{k-1} + \gamma^n \lambda^{n-1}.$$
#
# We test it on random rollouts in two ways: with random changes and terminations, and with what should be
# the worst case, in which every value rises by δ and no episode ends. (Where a time limit cuts an episode,
# $n$ counts the steps to the cut.)

# %%
bound = theory.sensitivity(discounts, trace, steps)
random, worst = theory.measured_changes(discounts, trace, steps, trials=2000)
page.show_figure("bound", theory_plots.bound(discounts, bound, random, worst), caption)

# %% [markdown]
# **How to read it.** The bound *holds* if nothing rises above the line, and is *sharp* if the dots lie on it.
#
# With $S_n = \sum_{j<n} (\gamma\lambda)^j$, the total weight of the rewards, the coefficient obeys
#
# $$1 - c_n = (1 - \gamma)\, S_n.$$
#
# The left side is the share of an error in the values that one backup removes. It vanishes at γ = 1. The
# table is for a whole rollout.

# %%
identity = {
    "γ": discounts,
    "largest random change": random[:, -1].max(1).round(3),
    "worst change": worst[:, -1].round(3),
    "bound c": bound[:, -1],
    "1 − c": 1 - bound[:, -1],
    "(1 − γ) S": (1 - pd.Series(discounts)) * theory.reach(discounts, trace, steps)[:, -1],
}
page.show_table("identity", pd.DataFrame(identity), caption)

# %% [markdown]
# ## Who moves a shared feature?
#
# Our summary of the paper gives this argument's conclusions but not its model, so the model below is ours.
# One unit feature $\phi = (\cos\theta, \sin\theta)$ serves a head for each horizon $o$. The head predicts
# $v = w_o \phi$, and takes gradient steps of size η towards the detached target $b_o e_1 + c_o v$. Here $c_o$
# is the coefficient above, and $b_o = r S_o$ is what a reward of $r$ a step contributes.
#
# Let $W$ be the heads whose loss may move θ. Near the fixed point, an update multiplies the error of θ by
# $1 - \eta K_W$, and that of each head by $1 - \eta (1 - c_o)$, where
#
# $$K_W = \sum_{o \in W} \frac{b_o^2}{1 - c_o}.$$
#
# By the identity, a head's term is $r^2 S_o / (1 - \gamma_o)$: it grows with the horizon.

# %%
shared = theory.SharedFeature(discounts, detached=0, trace=trace, steps=steps)
detached = theory.SharedFeature(discounts, detached=1, trace=trace, steps=steps)

gains = {"γ": discounts, "term at r = 1": shared.gains(), "share": shared.gains() / shared.gains().sum()}
page.show_table("gains", pd.DataFrame(gains), caption)
say(
    f"Detaching the longest horizon moves the largest stable step from {shared.largest_step():.2g} "
    f"to {detached.largest_step():.2g}."
)

# %% [markdown]
# To check this without the formula, we differentiate the update itself by finite differences, and ask
# whether the Jacobian's spectral radius is below 1. Automatic differentiation would give another answer: it
# sees no derivative through a detached target, although the target does move from one update to the next.

# %%
between = (shared.largest_step() * detached.largest_step()) ** 0.5
page.show_figure("stability", theory_plots.stability(shared, detached, step=between), caption)

# %% [markdown]
# **How to read it.** On the left, shades are measured and lines are the formulas. The blue band contracts
# only once the longest horizon is detached. The sloping edges are the angle's condition, $\eta K_W < 2$. The
# upright edge is the heads' own, $\eta (1 - c_o) < 2$, which detaching doesn't change. On the right, both
# models start with the feature turned by .01 radians, at a step size inside the band.
#
# This is one feature, near its fixed point, under plain gradient descent. It shows how detaching *can* help,
# and not that it does in a deep network under Kron: [the ablations](06_ablations.ipynb) test that, and
# [the drift study](05_drift.ipynb) measures how real targets move.
#
# ## The claims
#
# These checks use the paper's settings and a grid around them, whatever you set above. *Ours* is, in turn:
# the measured ratio; the largest change as a share of the bound; the largest error in the identity; and the
# share of a grid of η, $r$ and $W$ on which the measured update does what the conditions say.

# %%
card = claims.scorecard({}, "paper", checks=theory.checks()).rename(columns={"our Δ": "ours"})
page.show_table("scorecard", card[["where", "claim", "reported", "ours", "verdict"]], "computed, no runs")
