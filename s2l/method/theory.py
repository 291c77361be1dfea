"""The paper's two theoretical results, each as a formula and as a measurement that tests the formula.

Importing this module needs only NumPy. The measurements of targets call `q_lambda`, and so load JAX.
Throughout, `discounts` holds K values of γ, `trace` is λ, and `steps` is N, the length of the longest return.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

DISCOUNTS = (0.9, 0.95, 0.98, 0.99)
TRACE = 0.65
STEPS = 32
PAPER_WEIGHT_RATIO = 21.1
TERMINATION_PROBABILITY = 0.05  # of each step of a random rollout
FINITE_DIFFERENCE_STEP = 1e-4
FLOAT32_TOLERANCE = 1e-4
FLOAT64_TOLERANCE = 1e-12
MAX_CONTRACTING_RADIUS = 1 - 1e-9  # below 1 by more than the error of the finite differences


class Check(NamedTuple):
    """The result of one numerical check."""

    value: float  # rounded well above the floating-point error, so that every machine prints the same
    passed: bool


def sensitivity(discounts: ArrayLike, trace: float = TRACE, steps: int = STEPS) -> np.ndarray:
    """Return c_n = (1-λ) Σ_{k<n} γ^k λ^(k-1) + γ^n λ^(n-1) for n = 1 … N, as [K, N].

    If no bootstrap value changes by more than δ, an n-step return changes by at most c_n δ.
    """
    k = np.arange(1, steps + 1)
    terms = np.asarray(discounts)[:, None] ** k * trace ** (k - 1)
    return (1 - trace) * (terms.cumsum(1) - terms) + terms


def reach(discounts: ArrayLike, trace: float = TRACE, steps: int = STEPS) -> np.ndarray:
    """Return S_n = Σ_{j<n} (γλ)^j, the total weight of the rewards in an n-step return, as [K, N]."""
    return ((np.asarray(discounts)[:, None] * trace) ** np.arange(steps)).cumsum(1)


def measured_weights(discounts: ArrayLike, trace: float = TRACE, steps: int = STEPS) -> np.ndarray:
    """Return the change of an N-step return when only the value k = 1 … N steps ahead rises by 1: [K, N]."""
    rewards = np.zeros((steps, steps))
    impulses = np.eye(steps + 1)[:, 1:]
    return _compute_returns(rewards, rewards.astype(bool), impulses, discounts, trace)[:, -1]


def measured_changes(
    discounts: ArrayLike, trace: float = TRACE, steps: int = STEPS, trials: int = 2000
) -> tuple[np.ndarray, np.ndarray]:
    """Measure how much the n-step returns of `trials` random rollouts change, for value changes within ±1.

    Returns:
        The absolute changes under uniform value changes and random terminations, [K, N, trials];
        and in the worst case, where every value rises by 1 and no step terminates, [K, N].
    """
    rng = np.random.RandomState(0)  # its stream is the same in every NumPy version
    rewards = rng.normal(size=(steps, trials + 1))
    values = rng.normal(size=(steps + 1, trials + 1))
    terminated = rng.random_sample(rewards.shape) < TERMINATION_PROBABILITY
    value_changes = rng.uniform(-1, 1, values.shape)
    # Rollout 0 is the worst case.
    terminated[:, 0] = False
    value_changes[:, 0] = 1.0
    before = _compute_returns(rewards, terminated, values, discounts, trace)
    after = _compute_returns(rewards, terminated, values + value_changes, discounts, trace)
    return_changes = np.abs(after - before)
    return return_changes[..., 1:], return_changes[..., 0]


@dataclass(frozen=True)
class SharedFeature:
    """A model of K heads that predict v = w φ from one shared unit feature φ = (cos θ, sin θ).

    Each head regresses on its detached target b e₁ + c v, with b = r S_N and c = c_N. A state is
    (θ, w₁ … w_K) on the last axis. In all methods, `step` is the step size η and `reward` is r. They may be
    arrays that broadcast, and their shape is the `...` of the result's.

    Attributes:
        detached: the number of heads, from the longest horizon down, whose loss does not update θ.
    """

    discounts: Sequence[float] = DISCOUNTS
    detached: int = 0
    trace: float = TRACE
    steps: int = STEPS

    def gains(self, reward: ArrayLike = 1.0) -> np.ndarray:
        """Return each head's term of K_W, [..., K]: b² / (1 - c), or 0 if the head is detached."""
        b, c = self._compute_coefficients(reward)
        return self._is_attached * b**2 / (1 - c)

    def largest_step(self, reward: ArrayLike = 1.0) -> np.ndarray:
        """Return the formula's limit on η, [...], under which η K_W and every η (1 - c) are below 2."""
        _, c = self._compute_coefficients(reward)
        return 2 / np.maximum(self.gains(reward).sum(-1), (1 - c).max())

    def compute_fixed_point(self, reward: ArrayLike = 1.0) -> np.ndarray:
        """Return the state θ = 0, w = b / (1 - c), as [..., K + 1]."""
        b, c = self._compute_coefficients(reward)
        return np.concatenate([np.zeros_like(b[..., :1]), b / (1 - c)], -1)

    def update(self, state: np.ndarray, step: ArrayLike, reward: ArrayLike = 1.0) -> np.ndarray:
        """Return `state` [..., K + 1] after a gradient step on Σ ½‖v - target‖², with constant targets."""
        b, c = self._compute_coefficients(reward)
        # Vectors of the plane are complex numbers: e₁ is 1, and dφ/dθ is iφ.
        feature = np.exp(1j * state[..., :1])
        weights = state[..., 1:]
        errors = weights * feature - (b + c * weights * feature)
        angle_terms = self._is_attached * (errors.conj() * weights * 1j * feature).real
        gradient = np.concatenate([angle_terms.sum(-1, keepdims=True), (errors.conj() * feature).real], -1)
        return state - np.asarray(step)[..., None] * gradient

    def compute_jacobian(self, step: ArrayLike, reward: ArrayLike = 1.0) -> np.ndarray:
        """Return the Jacobian of `update` at the fixed point, [..., K + 1, K + 1].

        It uses central differences, because autodiff ignores that the detached targets depend on the state.
        """
        state = self.compute_fixed_point(reward)
        columns = [
            self.update(state + offset, step, reward) - self.update(state - offset, step, reward)
            for offset in FINITE_DIFFERENCE_STEP * np.eye(state.shape[-1])
        ]
        return np.stack(columns, -1) / (2 * FINITE_DIFFERENCE_STEP)

    def contracts(self, step: ArrayLike, reward: ArrayLike = 1.0) -> np.ndarray:
        """Return whether the spectral radius of the measured Jacobian is below 1, [...]."""
        eigenvalues = np.linalg.eigvals(self.compute_jacobian(step, reward))
        return np.abs(eigenvalues).max(-1) < MAX_CONTRACTING_RADIUS

    def angles(self, step: float, start: float = 0.01, updates: int = 30) -> np.ndarray:
        """Return θ over `updates` steps from the fixed point with θ = `start`, as [updates + 1]."""
        states = [np.r_[start, self.compute_fixed_point()[1:]]]
        for _ in range(updates):
            states.append(self.update(states[-1], step))
        return np.array(states)[:, 0]

    @property
    def _is_attached(self) -> np.ndarray:
        return np.arange(len(self.discounts)) < len(self.discounts) - self.detached

    def _compute_coefficients(self, reward: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
        """Return each head's b, [..., K], and c, [K]."""
        b = np.asarray(reward)[..., None] * reach(self.discounts, self.trace, self.steps)[:, -1]
        return b, sensitivity(self.discounts, self.trace, self.steps)[:, -1]


def checks() -> dict[str, Check]:
    """Test the paper's theoretical claims numerically, at its settings and around them.

    Returns:
        A `Check` for each claim, with these values:
        ratio: the weight of a change 32 steps ahead at γ = .99 over that at .9. The paper reports 21.1.
        bound: the largest change of a return divided by c_n δ. It is 1 if the bound holds and is tight.
        identity: the largest error in 1 - c_n = (1-γ) S_n, including γ = 1.
        contraction: the fraction of (η, r, W) at which the measured update contracts as the formulas predict.
    """
    discounts = np.array([0.5, *DISCOUNTS, 1.0])
    traces = (0.0, TRACE, 0.9)
    return {
        "ratio": _check_ratio(),
        "bound": _check_bound(discounts, traces),
        "identity": _check_identity(discounts, (*traces, 1.0)),
        "contraction": _check_contraction(),
    }


def _check_ratio() -> Check:
    short_weight, long_weight = measured_weights((DISCOUNTS[0], DISCOUNTS[-1]))[:, -1]
    ratio = round(float(long_weight / short_weight), 1)
    return Check(ratio, ratio == PAPER_WEIGHT_RATIO)


def _check_bound(discounts: np.ndarray, traces: Sequence[float]) -> Check:
    bounds = np.stack([sensitivity(discounts, trace) for trace in traces])
    changes = [measured_changes(discounts, trace, trials=256) for trace in traces]
    random_ratios = np.stack([random_changes.max(-1) for random_changes, _ in changes]) / bounds
    worst_ratios = np.stack([worst_changes for _, worst_changes in changes]) / bounds
    max_ratio = float(max(random_ratios.max(), worst_ratios.max()))
    is_tight = float(worst_ratios.min()) > 1 - FLOAT32_TOLERANCE
    return Check(round(max_ratio, 3), is_tight and max_ratio < 1 + FLOAT32_TOLERANCE)


def _check_identity(discounts: np.ndarray, traces: Sequence[float]) -> Check:
    left_sides = np.stack([1 - sensitivity(discounts, trace) for trace in traces])
    right_sides = np.stack([(1 - discounts[:, None]) * reach(discounts, trace) for trace in traces])
    error = float(np.abs(left_sides - right_sides).max())
    return Check(round(error, 9), error < FLOAT64_TOLERANCE)


def _check_contraction() -> Check:
    step_sizes = np.r_[-0.01, 0.0, np.geomspace(1e-4, 30, 40)][:, None]
    rewards = np.geomspace(0.005, 3, 12)
    agreements = []
    for detached_count in range(len(DISCOUNTS)):
        model = SharedFeature(detached=detached_count)
        gain = step_sizes * model.gains(rewards).sum(-1)
        angle_derivative = model.compute_jacobian(step_sizes, rewards)[..., 0, 0]
        angle_agrees = (np.abs(angle_derivative) < MAX_CONTRACTING_RADIUS) == ((gain > 0) & (gain < 2))
        is_within_limit = (step_sizes > 0) & (step_sizes < model.largest_step(rewards))
        agreements.append(angle_agrees & (model.contracts(step_sizes, rewards) == is_within_limit))
    return Check(float(np.mean(agreements)), bool(np.all(agreements)))


@cache
def _get_jitted_q_lambda() -> Callable[..., Any]:
    import jax

    from s2l.method.targets import q_lambda

    return jax.jit(q_lambda)


def _compute_returns(
    rewards: np.ndarray, terminated: np.ndarray, values: np.ndarray, discounts: ArrayLike, trace: float
) -> np.ndarray:
    """Return `q_lambda` of `values` [N + 1, B] as [K, N, B], where index n - 1 holds the n-step return."""
    discounts = np.asarray(discounts, float)
    values = np.broadcast_to(values, (len(discounts), *values.shape))
    fillers = np.zeros_like(terminated)
    returns = _get_jitted_q_lambda()(rewards, terminated, fillers, values, discounts, float(trace))
    return np.asarray(returns, float)[:, ::-1]
