"""What rlloop reads of an env's `info`."""

import warnings
from typing import Any, NamedTuple

import numpy as np

from rlloop.envs.actions import Actions
from rlloop.envs.masks import blocked_by
from rlloop.support.errors import UserError


class Info(NamedTuple):
    success: bool | None = None  # the last that was said of it in this episode
    success_once: bool = False
    preview: Any = None
    blocked: np.ndarray | None = None  # [A]
    cost: float | None = None  # of the last decision's steps; None until the env has given one

    def at_reset(self, given: Any, actions: Actions) -> "Info":
        return Info(cost=self.cost)._present(given, actions, False)

    def at_decision(self) -> "Info":
        return self if self.cost is None else self._replace(cost=0.0)

    def after_step(self, given: Any, actions: Actions, ended: bool) -> "Info":
        info, given = self._present(given, actions, ended), given if isinstance(given, dict) else {}
        for key in ("success", "is_success"):
            if isinstance(said := given.get(key), int | float | np.bool_ | np.number):
                info = info._replace(success=bool(said), success_once=info.success_once or bool(said))
        if given.get("cost") is None:
            return info
        if np.size(given["cost"]) != 1 or isinstance(given["cost"], str | dict):
            warnings.warn('info["cost"] is left out, since it is not one number', stacklevel=1)
            return info
        return info._replace(cost=(info.cost or 0.0) + finite(given["cost"], 'info["cost"]'))

    def _present(self, given: Any, actions: Actions, ended: bool) -> "Info":
        preview, mask = (given.get("preview"), given.get("action_mask")) if isinstance(given, dict) else (None, None)
        if mask is not None and not actions.groups:
            warnings.warn('info["action_mask"] is left out, since these actions are not discrete', stacklevel=1)
            mask = None
        blocked = None if mask is None else blocked_by(mask, actions, 'info["action_mask"]', ended)
        return self._replace(preview=preview, blocked=blocked)


def finite(given: Any, name: str) -> float:
    try:
        number = np.asarray(given, np.float64).item()
    except (TypeError, ValueError):
        number = np.nan
    if not abs(number) <= 3e38:  # the buffer is float32
        raise UserError(f"{name} is {given!r}, and must be one finite number")
    return float(number)
