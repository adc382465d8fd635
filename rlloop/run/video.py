"""Pictures, on disk and in TensorBoard."""

import io
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

import numpy as np
from tensorboard.compat.proto.summary_pb2 import Summary

from rlloop.run.events import Events
from rlloop.run.files import replacing
from rlloop.support.errors import require


def gif(frames: Sequence[np.ndarray], fps: float) -> bytes:
    """frames of [height,width,3]"""
    images = [require("PIL.Image", "plots").fromarray(frame) for frame in frames]
    for image in images:
        image.thumbnail((320, 320))
    data = io.BytesIO()
    # Viewers slow down any frame shorter than 20 ms.
    images[0].save(data, "GIF", save_all=True, append_images=images[1:], duration=max(20, 1000 / fps), loop=0)
    return data.getvalue()


def publish(path: Path, picture: bytes, step: int) -> None:
    """Write a PNG or GIF, and an event beside it. An image summary animates; `add_video` is broken."""
    with replacing(path) as file:
        file.write(picture)
    width, height = require("PIL.Image", "plots").open(io.BytesIO(picture)).size
    image = Summary.Image(height=height, width=width, colorspace=3, encoded_image_string=picture)
    with closing(Events(path.parent)) as events:
        events.add(Summary(value=[Summary.Value(tag=f"eval/{path.stem}", image=image)]), step)
