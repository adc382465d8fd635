"""Planners know a score function, never a model, and keep no state: the plan goes in and comes out."""

from rlloop.planners.cem import CEM
from rlloop.planners.gradient import Gradient
from rlloop.planners.icem import ICEM
from rlloop.planners.mppi import MPPI
from rlloop.planners.shooting import RandomShooting

__all__ = ["CEM", "ICEM", "MPPI", "Gradient", "RandomShooting"]
