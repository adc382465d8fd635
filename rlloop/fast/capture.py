"""Runs a function of tensors as one CUDA graph launch."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Generator, Tensor

from rlloop._started import collector_paused
from rlloop.protocols import Function

Recording = tuple[list, tuple[Tensor, ...], Callable[[], None]]  # static inputs, static outputs, and the replay


class Captured:
    """Records `function` once for each set of input shapes, then replays it on static buffers.

    The function must have fixed shapes and read no tensor on the host. A generator may be among its
    arguments, and must be the same one at every call. Outputs are overwritten by the next call. Off CUDA,
    a replay calls the function on the same static buffers, which is how this logic is tested.
    """

    def __init__(
        self, function: Function, mutated: Iterable[Tensor], device: torch.device, failed: Callable[[Exception], None]
    ) -> None:
        """`failed` hears of a recording that fails. If it returns, those shapes run unrecorded."""
        self._function, self._mutated, self._device, self._failed = function, list(mutated), device, failed
        self._recordings: dict[tuple, Recording | None] = {}

    def __call__(self, *args: Tensor | Generator | float) -> tuple[Tensor, ...]:
        key = tuple(arg.shape if isinstance(arg, Tensor) else arg for arg in args)
        if key not in self._recordings:
            self._recordings[key] = self._record(args)
        if (recording := self._recordings[key]) is None:
            return self._function(*args)
        static, outputs, replay = recording
        for buffer, arg in zip(static, args, strict=True):
            if isinstance(arg, Tensor) and isinstance(buffer, Tensor):
                buffer.copy_(arg)
        replay()
        return outputs

    def _record(self, args: Sequence[Tensor | Generator | float]) -> Recording | None:
        static = [arg.to(self._device, copy=True) if isinstance(arg, Tensor) else arg for arg in args]
        record = self._record_cuda if self._device.type == "cuda" else self._record_plain
        try:
            # Freeing an old graph during a capture is a CUDA error, and graphs sit in reference cycles.
            with self._undone([arg for arg in args if isinstance(arg, Generator)]), collector_paused():
                return static, *record(static)
        except Exception as error:  # a capture can fail in any of CUDA's ways
            self._failed(error)
            return None

    @contextmanager
    def _undone(self, generators: Sequence[Generator]) -> Iterator[None]:
        """Recording runs the function, and that must not count as a call."""
        tensors = [tensor.clone() for tensor in self._mutated]
        states = [generator.get_state() for generator in generators]
        try:
            yield
        finally:
            for tensor, saved in zip(self._mutated, tensors, strict=True):
                tensor.copy_(saved)
            for generator, saved in zip(generators, states, strict=True):
                generator.set_state(saved)

    def _record_cuda(self, static: list) -> tuple[tuple[Tensor, ...], Callable[[], None]]:
        with torch.cuda.device(self._device):
            stream = torch.cuda.Stream()
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):  # libraries allocate their workspaces on first use
                for _ in range(2):
                    self._function(*static)
            torch.cuda.current_stream().wait_stream(stream)
            graph = torch.cuda.CUDAGraph()
            for arg in static:
                if isinstance(arg, Generator) and torch.__version__ < "2.14":  # later ones do it themselves
                    graph.register_generator_state(arg)  # so that each replay draws fresh numbers
            with torch.cuda.graph(graph, stream=stream):
                outputs = self._function(*static)
        return outputs, graph.replay

    def _record_plain(self, static: list) -> tuple[tuple[Tensor, ...], Callable[[], None]]:
        outputs = tuple(output.clone() for output in self._function(*static))

        def replay() -> None:
            for output, value in zip(outputs, self._function(*static), strict=True):
                output.copy_(value)

        return outputs, replay
