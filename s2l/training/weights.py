"""A run's final weights, as one safetensors file that holds all that its agent needs."""

import json
from pathlib import Path

import jax
import numpy as np
import safetensors.numpy
from flax.traverse_util import flatten_dict, unflatten_dict
from safetensors import SafetensorError, safe_open

from s2l.config.schema import Config, remove_probe
from s2l.records.record import Record, sanitise_filename
from s2l.records.workspace import Workspace
from s2l.training.agent import Agent
from s2l.training.domain_agents import AGENT_CLASSES
from s2l.training.trainer import Trainer
from s2l.utils.errors import S2LError
from s2l.utils.files import write_atomically

FORMAT = 1
SUFFIX = ".safetensors"
KEY_SEPARATOR = "/"


def get_weights_path(config: Config, workspace: Workspace) -> Path:
    """Return the file in `workspace` for the weights of `config`. A drift probe does not change it."""
    filename = f"seed{config.seed}-{remove_probe(config).content_hash}{SUFFIX}"
    return workspace.root / "data/agents" / config.domain / sanitise_filename(config.task) / filename


def write_weights(path: Path, trainer: Trainer, record: Record) -> None:
    """Write the agent of `trainer`, whose run produced `record`, to `path`."""
    params, agent_metadata = AGENT_CLASSES[record.config.domain].export_trainer(trainer)
    leaves = flatten_dict(params, sep=KEY_SEPARATOR)
    # safetensors copies an array's memory without regard to its strides.
    tensors = {key: np.asarray(leaf, order="C") for key, leaf in leaves.items()}
    metadata = {
        "s2l_format": str(FORMAT),
        "record": record.model_dump_json(),
        "agent": json.dumps(agent_metadata),
    }
    write_atomically(path, safetensors.numpy.save(tensors, metadata))


def read_agent(path: Path, expected_config: Config | None = None, trust_code: bool = False) -> Agent:
    """Read and validate an agent.

    Args:
        path: a file that `write_weights` wrote.
        expected_config: if given, the file must be of this run, and the code that it names is trusted.
        trust_code: allow the agent to import any code that the file names.
    """
    try:
        with safe_open(path, framework="numpy") as file:
            metadata = file.metadata() or {}
            tensors = file.get_tensors()
        if int(metadata["s2l_format"]) > FORMAT:
            raise S2LError(
                f"The weights {path} have format {metadata['s2l_format']}, and this s2l reads up to "
                f"{FORMAT}. Upgrade s2l to read them."
            )
        record = Record.model_validate_json(metadata["record"])
        agent_metadata = json.loads(metadata["agent"])
        agent_class = AGENT_CLASSES[record.config.domain]
        code_references = agent_class.list_code_references(agent_metadata)
        params = unflatten_dict(tensors, sep=KEY_SEPARATOR)
    except OSError as error:
        raise S2LError(f"Cannot read the weights {path} ({error}). Check the path.") from None
    except (SafetensorError, ValueError, KeyError, TypeError) as error:
        cause = str(error).partition("\n")[0]
        raise S2LError(
            f"{path} is truncated, corrupt or not an s2l agent ({type(error).__name__}: {cause}). "
            "Restore it, or delete it to train its weights again."
        ) from None

    if expected_config is None:
        code_references += [name for name in (record.config.rule, record.config.task) if ":" in name]
    elif remove_probe(record.config) != remove_probe(expected_config):
        raise S2LError(f"{path} holds the weights of another run ({record}). Move it away.")
    if code_references and not trust_code:
        raise S2LError(
            f"The agent in {path} imports and runs {', '.join(map(repr, code_references))}. "
            "If you trust that code, pass trust_code=True or --trust-code."
        )
    agent = agent_class(record, jax.device_put(params), agent_metadata)
    expected_params = jax.eval_shape(agent.init_params, jax.random.PRNGKey(0))
    if jax.tree.map(np.shape, expected_params) != jax.tree.map(np.shape, params):
        raise S2LError(
            f"The tensors in {path} do not match the networks of its config. "
            f"Load it with the code that trained it (commit {record.provenance.commit})."
        )
    return agent
