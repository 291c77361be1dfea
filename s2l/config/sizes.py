"""Parameter counts of PQN's network in closed form, so that matching sizes needs no JAX."""

from bisect import bisect_left

from s2l.config.schema import STACKED_FRAMES, AtariConfig, MazeConfig
from s2l.config.tasks import load_atari_games

MAZE_OBSERVATION_DIM = 2
MAZE_NUM_ACTIONS = 4


def count_parameters(config: AtariConfig | MazeConfig) -> int:
    """Return the total number of parameters of all the learners of `config`."""

    def count_dense_layer_norm(input_size: int, output_size: int) -> int:
        return (input_size + 3) * output_size  # the kernel, the bias, and LayerNorm's scale and bias

    if isinstance(config, MazeConfig):
        trunk_count = count_dense_layer_norm(MAZE_OBSERVATION_DIM, config.features)
        encoding_size = config.features
        num_actions = MAZE_NUM_ACTIONS
    else:
        trunk_count = 0
        input_channels = STACKED_FRAMES
        for (_, kernel, _), (side, channels) in zip(config.convolutions, config.feature_maps, strict=True):
            trunk_count += (kernel**2 * input_channels + 1 + 2 * side**2) * channels
            input_channels = channels
        encoding_size = side**2 * channels
        num_actions = load_atari_games()[config.task].num_actions
    trunk_count += count_dense_layer_norm(encoding_size, config.width)
    trunk_count += 2 * config.blocks * count_dense_layer_norm(config.width, config.width)
    trunk_count += count_dense_layer_norm(config.width, config.features)
    head_count = (config.features + 1) * num_actions
    return config.learners * trunk_count + len(config.discounts) * head_count


def match_parameter_count(config: AtariConfig | MazeConfig, parameter_count: int) -> AtariConfig | MazeConfig:
    """Return `config` with the `width` that brings its parameter count closest to `parameter_count`."""

    def compute_count_difference(width: int) -> int:
        return count_parameters(config.model_copy(update={"width": width})) - parameter_count

    upper_width = bisect_left(range(parameter_count), 0, lo=2, key=compute_count_difference)
    width = min(upper_width - 1, upper_width, key=lambda width: abs(compute_count_difference(width)))
    return config.replace(width=width)
