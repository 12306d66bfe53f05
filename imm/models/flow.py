"""Watching a forward pass, to learn which layers run and which of them make the outputs."""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves
from torch.utils.weak import WeakIdKeyDictionary

from imm.models.wrappers import eagerly

WEIGHT_LAYERS = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d)
OTHER_PARAMETER = "<other>"


class LastLayers(TorchFunctionMode):
    """Inside the block, each tensor remembers the linear and convolution layers that it came from most recently.

    A parameter that was applied after them, such as a normalisation's, is remembered as `OTHER_PARAMETER`.
    A single number, such as a temperature, is not.
    """

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.called: list[str] = []
        self._model, self._stack = model, ExitStack()
        self._sources = WeakIdKeyDictionary()

    def __enter__(self) -> "LastLayers":
        self._stack.enter_context(eagerly(self._model))
        self._stack.enter_context(torch.no_grad())
        for name, layer in self._model.named_modules():
            if isinstance(layer, WEIGHT_LAYERS):
                self._stack.enter_context(layer.register_forward_hook(partial(self._mark, name)))
        super().__enter__()  # type: ignore[no-untyped-call]
        return self

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)  # type: ignore[no-untyped-call]
        self._stack.close()

    def of(self, values: Any) -> set[str]:
        """The names of the layers behind any nesting of tensors."""
        tensors = _tensors(values)
        others = {OTHER_PARAMETER for one in tensors if isinstance(one, nn.Parameter) and one.numel() > 1}
        return others.union(*(self._sources.get(tensor, ()) for tensor in tensors))

    def _mark(self, name: str, layer: nn.Module, inputs: Any, output: Any) -> None:
        self.called.append(name)
        self._sources.update((tensor, {name}) for tensor in _tensors(output))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        # These take only a type or a shape from their second argument.
        borrows = func in (Tensor.to, Tensor.type_as, Tensor.view_as, Tensor.expand_as)
        for tensor in _tensors(args[0] if func is Tensor.__setitem__ else result):
            self._sources[tensor] = self.of(args[0] if borrows else (args, kwargs))
        return result


def _tensors(values: Any) -> Sequence[Tensor]:
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor)]
