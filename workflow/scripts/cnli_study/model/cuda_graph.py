"""Replay a function as a CUDA graph. The capture has never run on a real GPU."""

from collections.abc import Callable

import torch

# Eager calls create the optimiser's state and cuBLAS's workspaces, which must precede the capture.
_WARMUP_CALLS = 3


class CudaGraphRunner:
    """A callable that runs a function eagerly for warm-up, and then replays it as a CUDA graph.

    Each call performs the function's work exactly once. On a CPU, every call is eager.
    """

    def __init__(self, function: Callable[[], None], device: torch.device) -> None:
        self._function = function
        self._is_cuda = device.type == "cuda"
        self._call_count = 0
        self._graph: torch.cuda.CUDAGraph | None = None

    def __call__(self) -> None:
        self._call_count += 1
        if not self._is_cuda:
            self._function()
        elif self._call_count <= _WARMUP_CALLS:
            warmup_stream = torch.cuda.Stream()
            warmup_stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(warmup_stream):
                self._function()
            torch.cuda.current_stream().wait_stream(warmup_stream)
        else:
            if self._graph is None:
                self._graph = torch.cuda.CUDAGraph()
                with torch.cuda.graph(self._graph):  # This records kernels without running them.
                    self._function()
            self._graph.replay()
