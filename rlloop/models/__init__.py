"""The networks. They are trained in `rlloop.training`."""
