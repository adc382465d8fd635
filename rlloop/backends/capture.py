"""Runs a function of tensors as one CUDA graph launch."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Generator, Tensor

from rlloop._started import collector_paused
from rlloop.protocols import Function
from rlloop.support.machine import device_is_shared

Recording = tuple[list, tuple[Tensor, ...], Callable[[], None]]  # static inputs, static outputs, and the replay


class Captured:
    """Records `function` once for each set of input shapes, then replays it on static buffers.

    The function must have fixed shapes and read no tensor on the host. A generator may be among its
    arguments: the graph gets a copy, since a capture that fails leaves its generator unusable. Outputs are
    overwritten by the next call. Nothing is recorded while a second thread computes. Off CUDA, a replay calls the
    function on the same static buffers, which is how this logic is tested.
    """

    def __init__(
        self, function: Function, mutated: Iterable[Tensor], device: torch.device, failed: Callable[[Exception], None]
    ) -> None:
        """`failed` hears of a recording that fails. If it returns, those shapes run unrecorded."""
        self._function, self._mutated, self._device, self._failed = function, list(mutated), device, failed
        self._recordings: dict[tuple, Recording | None] = {}

    def __getstate__(self) -> dict[str, object]:
        """A graph points into the original's memory, so a copy records its own."""
        return vars(self) | {"_recordings": {}}

    def __call__(self, *args: Tensor | Generator | float) -> tuple[Tensor, ...]:
        key = tuple(getattr(arg, "shape", None if isinstance(arg, Generator) else arg) for arg in args)
        if key not in self._recordings and not device_is_shared():
            self._recordings[key] = self._record(args)
        if (recording := self._recordings.get(key)) is None:
            return self._function(*args)
        static, outputs, replay = recording
        generators = []
        for buffer, arg in zip(static, args, strict=True):
            if isinstance(arg, Tensor):
                buffer.copy_(arg)
            elif isinstance(arg, Generator):
                generators.append((buffer.set_state(arg.get_state()), arg))
        replay()
        for own, given in generators:
            given.set_state(own.get_state())
        return outputs

    def _record(self, args: Sequence[Tensor | Generator | float]) -> Recording | None:
        static = [arg.to(self._device, copy=True) if isinstance(arg, Tensor) else arg for arg in args]
        static = [Generator(arg.device) if isinstance(arg, Generator) else arg for arg in static]
        record = self._record_cuda if self._device.type == "cuda" else self._record_plain
        try:
            # Freeing an old graph during a capture is a CUDA error, and graphs sit in reference cycles.
            with self._undone(), collector_paused():
                return static, *record(static)
        except Exception as error:  # a capture can fail in any of CUDA's ways
            self._failed(error)
            return None

    @contextmanager
    def _undone(self) -> Iterator[None]:
        """Recording runs the function, and that must not count as a call."""
        tensors = [tensor.clone() for tensor in self._mutated]
        try:
            yield
        finally:
            for tensor, saved in zip(self._mutated, tensors, strict=True):
                tensor.copy_(saved)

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
            with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
                outputs = self._function(*static)
        return outputs, graph.replay

    def _record_plain(self, static: list) -> tuple[tuple[Tensor, ...], Callable[[], None]]:
        outputs = tuple(output.clone() for output in self._function(*static))

        def replay() -> None:
            for output, value in zip(outputs, self._function(*static), strict=True):
                output.copy_(value)

        return outputs, replay
