"""The rollout in plain torch: any model, any device, and the standard that the fast ones are held to."""

import torch
from torch import Tensor

from rlloop.agent.actor_critic import ActorCritic
from rlloop.envs.actions import Actions
from rlloop.protocols import Model, Trajectories


class ReferenceRollout:
    def __init__(self, model: Model, actions: Actions, value: ActorCritic | None = None) -> None:
        self._model, self._actions, self._value = model, actions, value

    def __call__(
        self, z: Tensor, actions: Tensor, noise: Tensor | None, follow_actor: bool, preview: Tensor | None = None
    ) -> Trajectories:
        batch, count, horizon, _ = actions.shape
        rows = (self._model.members, batch, 1 if noise is None else noise.shape[3], count)

        def spread(x: Tensor) -> Tensor:
            """Anything that broadcasts to [E,B,P,N,*] -> [E,M,*]"""
            return x.expand(*rows, -1).flatten(1, 3)

        states, steps = [spread(z[:, None, None])], []
        for h in range(horizon):
            action = spread(actions[:, None, :, h])
            if follow_actor and self._value is not None:
                action = action + self._value.act(states[-1])
            action = self._actions.snap(action)
            state, *rest = self._model.step(
                states[-1], action, None if noise is None else spread(noise[h, ..., None, :])
            )
            states.append(
                state
                if preview is None or h >= preview.shape[1]
                else self._model.given(state, spread(preview[:, h, None, None]))
            )
            steps.append((action, *rest))
        columns = (states, *zip(*steps, strict=True))
        return Trajectories(*(torch.stack(list(column)).unflatten(2, rows[1:]) for column in columns))
