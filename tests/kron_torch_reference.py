"""Run the `kron-torch` package on given gradients and probes: `python THIS inputs.npz updates.npz`.

It runs in the peers' environment, which has PyTorch. For tensor i the input holds `param{i}`, and
`grads{i}` and `probes{i}` with a leading axis over steps. The output holds each tensor's updates.
"""

import sys
from unittest.mock import patch

import numpy as np
import torch
from kron_torch import Kron


def main(input_path, output_path):
    data = {name: torch.from_numpy(array) for name, array in np.load(input_path).items()}
    tensor_count = sum(name.startswith("param") for name in data)
    initial_params, grads, probes = (
        [data[f"{k}{i}"] for i in range(tensor_count)] for k in ("param", "grads", "probes")
    )
    params = [initial_param.clone() for initial_param in initial_params]
    optimiser = Kron(
        params,
        lr=1.0,
        weight_decay=data["weight_decay"].item(),
        max_size_triangular=data["max_triangular"].item(),
    )
    updates = []
    for step in range(len(grads[0])):
        for param, initial_param, grad in zip(params, initial_params, grads, strict=True):
            param.copy_(initial_param)
            param.grad = grad[step]
        with patch("torch.randn_like", side_effect=[probe[step] for probe in probes]):
            optimiser.step()
        updates.append(
            [param - initial_param for param, initial_param in zip(params, initial_params, strict=True)]
        )
    np.savez(output_path, *(torch.stack(series).numpy() for series in zip(*updates, strict=True)))


if __name__ == "__main__":
    main(*sys.argv[1:])
