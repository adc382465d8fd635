"""The built-in planners' names, by their import paths."""

NAMES = {
    "rlloop.planners.CEM": "cem",
    "rlloop.planners.ICEM": "icem",
    "rlloop.planners.MPPI": "mppi",
    "rlloop.planners.RandomShooting": "random",
    "rlloop.planners.Gradient": "gradient",
}
SAMPLING = ("cem", "icem", "mppi", "random")
