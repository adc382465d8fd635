"""What every backend can run. Types are exact, since a subclass may change what a kernel has written out."""

from rlloop.agent.actor_critic import ActorCritic, DiscreteActorCritic
from rlloop.models.ensemble import Ensemble
from rlloop.models.history import Differences, Regressors
from rlloop.models.mlp import MLP
from rlloop.models.nominal import ARX, NARX
from rlloop.protocols import Model

VALUES = (type(None), ActorCritic, DiscreteActorCritic)


def is_built_in(model: Model) -> bool:
    if type(model) is not Ensemble or type(model.net) is not MLP:
        return False
    return (type(model.stack), type(model.nominal)) in (
        (Differences, type(None)),
        (Regressors, ARX),
        (Regressors, NARX),
    )
