"""do-mpc with IPOPT, on an affine model with one action, whose state is the output, its set-point and then the rest."""

import json
import os
import sys
import time

import casadi
import do_mpc
import numpy as np

_HELD = {}


def build(
    step: list[list[float]], horizon: int, bounds: list[float], move_cost: float, ceiling: float, penalty: float
) -> None:
    """step[Z+2,Z] maps a state, the action and a 1 to the next state. Absolute values are in epigraph form."""
    matrix, model = np.array(step).T, do_mpc.model.Model("discrete")
    z = model.set_variable("_x", "z", (len(matrix), 1))
    model.set_variable("_x", "last")
    action, error, move = (model.set_variable("_u", name) for name in ("action", "error", "move"))
    margin = model.set_variable("_tvp", "margin")
    after = casadi.sparsify(casadi.DM(matrix)) @ casadi.vertcat(z, action, 1)
    model.set_rhs("z", after)
    model.set_rhs("last", action)
    model.set_expression("output", after[0])
    model.setup()
    mpc, output, x, u = do_mpc.controller.MPC(model), model.aux["output"], model.x, model.u
    mpc.settings.n_horizon, mpc.settings.t_step = horizon, 1.0
    mpc.settings.supress_ipopt_output()
    mpc.set_objective(casadi.DM(0), error + move_cost * move)
    mpc.set_rterm(action=0)
    for sign in (1, -1):
        mpc.set_nl_cons(f"error{sign}", sign * (output - x["z"][1]) - u["error"], ub=0)
        mpc.set_nl_cons(f"move{sign}", sign * (u["action"] - x["last"]) - u["move"], ub=0)
    mpc.set_nl_cons("limit", output + margin, ub=ceiling, soft_constraint=True, penalty_term_cons=penalty)
    mpc.bounds["lower", "_u", "action"], mpc.bounds["upper", "_u", "action"] = bounds
    margins = mpc.get_tvp_template()
    mpc.set_tvp_fun(lambda _: margins)
    mpc.setup()
    mpc.set_initial_guess()
    _HELD.update(mpc=mpc, margins=margins)


def decide(state: list[float], margins: list[float]) -> tuple[float, float]:
    """`state` ends in the last action -> the action, and the seconds that it took."""
    for step, margin in enumerate(margins):
        _HELD["margins"]["_tvp", step, "margin"] = margin
    _HELD["mpc"].reset_history()  # or each step would copy a longer one
    began = time.perf_counter()
    action = _HELD["mpc"].make_step(np.array(state))
    return float(action[0, 0]), time.perf_counter() - began


if __name__ == "__main__":
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # IPOPT prints there
    for line in sys.stdin:
        name, arguments = json.loads(line)
        print(json.dumps(globals()[name](**arguments)), file=answers, flush=True)
