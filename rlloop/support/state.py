"""Named tensors that change in place: the form in which every learned thing is saved."""

from collections.abc import Sequence

from torch import Tensor

from rlloop.support.errors import UserError


def nest(**parts: dict[str, Tensor]) -> dict[str, Tensor]:
    return {f"{prefix}.{name}": tensor for prefix, part in parts.items() for name, tensor in part.items()}


def snapshot(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {name: tensor.to("cpu", copy=True) for name, tensor in tensors.items()}


def restore(tensors: dict[str, Tensor], saved: dict[str, Tensor], optional: Sequence[str] = ()) -> None:
    """A whole saved part, such as `value`, may go unused, and an `optional` one may be missing.

    The others must match, name for name.
    """
    tensors = {name: x for name, x in tensors.items() if name in saved or set(name.split(".")).isdisjoint(optional)}
    parts = {name.partition(".")[0] for name in tensors}
    for name in [*tensors, *(name for name in saved if name.partition(".")[0] in parts)]:
        if name not in tensors or name not in saved or tensors[name].shape != saved[name].shape:
            raise UserError(f"the saved weights do not fit at {name}: the network has changed since they were saved")
    for name, tensor in tensors.items():
        tensor.copy_(saved[name])
