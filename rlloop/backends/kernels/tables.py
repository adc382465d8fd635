"""What the kernels read of a model. The arrays are views of its live tensors."""

from typing import NamedTuple

import numpy as np

Array = np.ndarray


class Learned(NamedTuple):
    """An `Ensemble`'s network, and the actions that it takes."""

    params: Array
    sizes: Array
    inputs: Array  # [3,Z] means, deviations and their inverses
    targets: Array  # [3,T] the same
    can_end: Array  # [1]
    terminal_bounds: Array  # [2,Z]
    groups: Array  # the count of each discrete action's choices
    grid: Array  # [3,A] centres, half-widths and whether they are whole; empty where a Box needs no rounding
    log_std_low: float
    log_std_span: float


class Linear(NamedTuple):
    """An ARX model and its regressors."""

    centre: Array  # [Z]
    coefficients: Array  # [Z,O]
    drift: Array  # [O]
    trust: Array  # [1] the network's weight
    moving: Array  # [O], 0 or 1
    kept: Array  # the share of each noise state and disturbance estimate that outlasts a step
    spans: Array  # [Z] the network's input that each column is summed into
    views: Array  # [V,Z] its weight there, for the dynamics and then for the rewards
    edge: float
    history: int


class Nonlinear(NamedTuple):
    """What a NARX model adds. They are empty for an ARX model."""

    hidden: Array  # [Z,U]
    readout: Array  # [U,O]
    units: Array  # [4,U] biases, slopes, and the bounds of their sums


class Plant(NamedTuple):
    learned: Learned
    linear: Linear
    nonlinear: Nonlinear
    consulted: bool  # whether the network runs
    members: int
    distinct: int  # the members that can differ
