"""A stand-in for torch's CUDA graph, so that capture and replay can be tested on a CPU."""

from contextlib import nullcontext
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only


class FakeCudaGraph(TorchDispatchMode):
    """Records tensor operations while it is entered, and repeats them on the same tensors.

    As with a real graph, the capture leaves no effect on tensors and cannot read their values, and
    a replay runs none of the captured Python code.
    """

    def __init__(self):
        super().__init__()
        self._operations, self._overwritten_values = [], []

    def __torch_dispatch__(self, operator, _types, args=(), kwargs=None):
        kwargs, schema = kwargs or {}, operator._schema
        assert torch.Tag.data_dependent_output not in operator.tags, f"{operator} reads a value"
        arguments = dict(zip((item.name for item in schema.arguments), args, strict=False)) | kwargs
        for argument in schema.arguments:
            if argument.alias_info and argument.alias_info.is_write:
                tensors = tree_leaves(arguments[argument.name])
                self._overwritten_values += [(tensor, tensor.clone()) for tensor in tensors]
        output = operator(*args, **kwargs)
        if not operator.is_view and torch.Tag.inplace_view not in operator.tags:
            self._operations.append((operator, *self._freeze_views((args, kwargs, output))))
        return output

    def __exit__(self, *exception):
        super().__exit__(*exception)
        for tensor, value in reversed(self._overwritten_values):
            tensor.detach().copy_(value)

    @staticmethod
    def _freeze_views(values):
        """Replace each tensor with an alias, which later changes to its shape do not affect."""
        return tree_map_only(torch.Tensor, torch.Tensor.detach, values)

    def replay(self):
        """Run the recorded operations, writing each result into the tensor from the capture."""
        for operator, args, kwargs, output in self._operations:
            result = operator(*args, **kwargs)
            for destination, source in zip(tree_leaves(output), tree_leaves(result), strict=True):
                if isinstance(destination, torch.Tensor):
                    destination.copy_(source)


def install_fake_cuda_graph(monkeypatch):
    """Replace torch's graph API with `FakeCudaGraph`, and its stream API with no-ops."""
    monkeypatch.setattr(torch.cuda, "CUDAGraph", FakeCudaGraph)
    monkeypatch.setattr(torch.cuda, "graph", lambda graph: graph)
    monkeypatch.setattr(torch.cuda, "Stream", mock.Mock())
    monkeypatch.setattr(torch.cuda, "current_stream", mock.Mock())
    monkeypatch.setattr(torch.cuda, "stream", nullcontext)
