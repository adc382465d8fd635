"""The dynamics model and its parts. They are fitted in `rlloop.training` and `rlloop.identification`."""
