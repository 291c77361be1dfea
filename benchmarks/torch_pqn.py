"""Paper-size scaled PQN and S2L in PyTorch, with `kron-torch`: the Atari peer."""

import envpool
import numpy as np
import torch
from kron_torch import Kron
from torch import Tensor, nn
from torch.nn.functional import relu

NUM_ENVS = 128
ROLLOUT = 32
MINIBATCH = 128
EPOCHS = 2
Q_LAMBDA = 0.65
EPSILON = 0.5
WIDTH = 512
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def make_normalised_dense(inputs: int) -> nn.Module:
    return nn.Sequential(nn.Linear(inputs, WIDTH), nn.LayerNorm(WIDTH))


class Learner(nn.Module):
    def __init__(self, num_actions: int) -> None:
        super().__init__()
        layers: list[nn.Module] = []
        for inputs, outputs, kernel, stride, side in (
            (4, 32, 8, 4, 20),
            (32, 64, 4, 2, 9),
            (64, 64, 3, 1, 7),
        ):
            layers += [
                nn.Conv2d(inputs, outputs, kernel, stride),
                nn.LayerNorm([outputs, side, side]),
                nn.ReLU(True),
            ]
        self.encoder = nn.Sequential(*layers, nn.Flatten(), make_normalised_dense(7 * 7 * 64))
        self.block = nn.Sequential(
            nn.ReLU(), make_normalised_dense(WIDTH), nn.ReLU(), make_normalised_dense(WIDTH)
        )
        self.features = make_normalised_dense(WIDTH)
        self.head = nn.Linear(WIDTH, num_actions)

    def forward(self, frames: Tensor, source: Tensor | None) -> tuple[Tensor, Tensor]:
        skip = self.encoder(frames)
        hidden = skip + self.block(skip) + skip
        if source is not None:
            hidden = hidden + source.detach()
        return self.head(relu(self.features(hidden))), hidden


class Agent:
    def __init__(self, discounts: list[float]) -> None:
        torch.set_float32_matmul_precision("high")  # TF32 on a GPU, as JAX has by default
        torch.backends.cudnn.benchmark = True
        self.envs = envpool.make_gymnasium("Pong-v5", num_envs=NUM_ENVS, episodic_life=True, reward_clip=True)
        self.frames = self.envs.reset()[0]
        self.done = np.zeros(NUM_ENVS, bool)
        self.num_actions = int(self.envs.action_space.n)
        self.discounts = torch.tensor(discounts, device=DEVICE)
        self.learners = [Learner(self.num_actions).to(DEVICE) for _ in discounts]
        assert sum(weight.numel() for weight in self.learners[0].parameters()) == 2_521_510
        # Merging dimensions, the default, would give one kernel an 8192² factor: more work than ours.
        self.optimisers = [Kron(net.parameters(), lr=2.5e-4 / 3, merge_dims=False) for net in self.learners]

    def compute_q_values(self, frames: Tensor) -> Tensor:
        scaled = frames / 255.0
        source = None
        values = []
        for learner in self.learners:
            value, source = learner(scaled, source)
            values.append(value)
        return torch.stack(values)

    @torch.no_grad()
    def collect_rollout(self) -> list[Tensor]:
        """Return frames, actions, fillers and Q(λ) targets, a row for each step."""
        frames, values, rows = [], [], []
        for _ in range(ROLLOUT):
            frames.append(torch.as_tensor(self.frames, device=DEVICE))
            max_q, greedy = self.compute_q_values(frames[-1]).max(-1)
            values.append(max_q)
            random_actions = np.random.randint(self.num_actions, size=NUM_ENVS)
            actions = np.where(np.random.rand(NUM_ENVS) < EPSILON, random_actions, greedy[-1].cpu().numpy())
            self.frames, rewards, terminated, truncated, _ = self.envs.step(actions)
            rows.append((actions, rewards, terminated, self.done))
            self.done = terminated | truncated
        values.append(self.compute_q_values(torch.as_tensor(self.frames, device=DEVICE)).amax(-1))
        columns = [torch.as_tensor(np.array(column), device=DEVICE) for column in zip(*rows, strict=True)]
        actions, rewards, terminated, fillers = columns
        next_target = values[-1]
        targets = []
        for t in reversed(range(ROLLOUT)):
            bootstrap = self.discounts[:, None] * ((1 - Q_LAMBDA) * values[t + 1] + Q_LAMBDA * next_target)
            next_target = torch.where(fillers[t], values[t], rewards[t] + ~terminated[t] * bootstrap)
            targets.insert(0, next_target.T)
        return [torch.cat(frames), actions.ravel(), fillers.ravel(), torch.cat(targets)]

    def update(self, samples: list[Tensor], indices: Tensor) -> None:
        frames, actions, fillers, targets = (column[indices] for column in samples)
        taken = self.compute_q_values(frames)[:, torch.arange(MINIBATCH), actions]
        (((taken - targets.T) * ~fillers).square().sum() / (~fillers).sum()).backward()
        for learner, optimiser in zip(self.learners, self.optimisers, strict=True):
            nn.utils.clip_grad_norm_(learner.parameters(), 10.0)
            optimiser.step()
            optimiser.zero_grad()

    def train_iteration(self) -> None:
        samples = self.collect_rollout()
        for _ in range(EPOCHS):
            for indices in torch.randperm(NUM_ENVS * ROLLOUT, device=DEVICE).split(MINIBATCH):
                self.update(samples, indices)
