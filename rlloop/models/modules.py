"""A user's `nn.Module`s as the members of one network."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from rlloop.support.errors import UserError
from rlloop.support.seeding import derive_seed, seeded_globally

_TRIAL_ROWS = (1, 3)


class Modules:
    def __init__(
        self, make: Callable[[], object], members: int, n_in: int, n_out: int, device: torch.device, seed: int
    ) -> None:
        """Each member is tried at once, which also gives lazy layers their weights."""
        self.members, self._n_out, self._seed, self._device = members, n_out, seed, device
        self._bias = torch.zeros(n_out, 1, dtype=torch.float32, device=device)
        self._steps = torch.zeros((), dtype=torch.int64)
        self._modules = nn.ModuleList()
        with seeded_globally(seed, device), torch.no_grad():
            for _ in range(members):
                module = make()
                if not isinstance(module, nn.Module):
                    raise UserError(f"model.network gave a {type(module).__name__}: it must be a torch.nn.Module")
                self._modules.append(module.to(device).float().eval())
                for rows in _TRIAL_ROWS:
                    self._run(module, self._bias.new_zeros(rows, n_in))
        self._weights = [weight for weight in self._modules.parameters() if weight.requires_grad]
        if not self._weights:
            raise UserError("model.network has no parameters to train: keep layers in attributes or an nn.ModuleList")
        self.params = torch.cat([weight.detach().flatten() for weight in self._weights])
        nn.utils.vector_to_parameters(self.params, self._weights)  # they are now views of it
        self._modules.requires_grad_(False)

    def __call__(self, x: Tensor) -> Tensor:
        """x[E,in,M] or [in,M] -> [E,out,M]"""
        rows = x.expand(self.members, -1, -1).mT
        # Copies, since a module may work in place.
        inputs = (part.clone(memory_format=torch.contiguous_format) for part in rows)
        return torch.stack(list(map(self._run, self._modules, inputs))).mT + self._bias

    @contextmanager
    def training(self) -> Iterator[list[nn.Parameter]]:
        """Dropout draws from the global generator, so that is seeded by the count of steps."""
        self._steps += 1
        self._set_training(True)
        try:
            with seeded_globally(derive_seed(self._seed, "network", int(self._steps)), self._device):
                yield self._weights
        finally:
            self._set_training(False)

    def tensors(self) -> dict[str, Tensor]:
        named = self._modules.state_dict(prefix="members.")
        return {"steps": self._steps} | {name: value for name, value in named.items() if isinstance(value, Tensor)}

    def shift(self, bias: Tensor) -> None:
        """Add bias[out,1] to the outputs."""
        self._bias += bias

    def _set_training(self, on: bool) -> None:
        self._modules.train(on)
        for weight in self._weights:
            weight.requires_grad_(on)

    def _run(self, module: nn.Module, rows: Tensor) -> Tensor:
        out, wanted = module(rows), (len(rows), self._n_out)
        if not isinstance(out, Tensor) or out.shape != wanted:
            got = f"shape {tuple(out.shape)}" if isinstance(out, Tensor) else f"a {type(out).__name__}"
            raise UserError(
                f"model.network: {type(module).__name__} gave {got} for inputs of shape {tuple(rows.shape)}; "
                f"it must give [rows, out_features], here {wanted}"
            )
        return out
