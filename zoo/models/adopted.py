"""A copy of an ordinary `nn.Module`, with priors on its parameters."""

import copy
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.func import functional_call
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

import guides
from zoo.contracts import Weights
from zoo.errors import DataError
from zoo.models.networks import Network
from zoo.models.priors import Weight

_BatchNorm = nn.modules.batchnorm._BatchNorm
_NORMS = (nn.modules.batchnorm._NormBase, nn.LayerNorm, nn.GroupNorm, nn.RMSNorm)
_EFFECTS: dict[Any, Callable[..., Tensor]] = {
    F.linear: guides.linear,
    F.conv1d: guides.conv,
    F.conv2d: guides.conv,
}


class _Route(TorchFunctionMode):
    """Send the products with these weights through the linear effect."""

    def __init__(self, weights: Sequence[Tensor]) -> None:
        super().__init__()
        self._routed = {id(weight) for weight in weights}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _EFFECTS and len(args) > 1 and id(args[1]) in self._routed:
            func = _EFFECTS[func]
        return func(*args, **(kwargs or {}))


class _Watch(TorchFunctionMode):
    """Note how a forward pass on `rows` rows uses each of the named tensors."""

    def __init__(self, tensors: Weights, rows: int) -> None:
        super().__init__()
        self._names, self._rows = {id(t): name for name, t in tensors.items()}, rows
        self.uses: Counter[str] = Counter()
        self.products: dict[str, str | None] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if any(isinstance(leaf, Tensor) for leaf in tree_leaves(result)):
            ids = [id(leaf) for leaf in tree_leaves((args, kwargs))]
            self.uses.update(self._names[i] for i in ids if i in self._names)
        if func in _EFFECTS and len(args) > 2 and id(args[1]) in self._names:
            x, weight, bias = args[:3]
            ungrouped = func is F.linear or (x.dim(), x.shape[1]) == (weight.dim(), weight.shape[1])
            if x.dim() > 1 and len(x) == self._rows and ungrouped:
                self.products[self._names[id(weight)]] = self._names.get(id(bias))
        return result

    def once_per_row(self) -> set[str]:
        return {
            weight
            for weight, bias in self.products.items()
            if self.uses[weight] == 1 and (bias is None or self.uses[bias] == 1)
        }


def outputs_of(module: nn.Module, x: Tensor, role: str = "network") -> Tensor:
    """A copy's outputs (rows, width) for `x`, or a `DataError` that says why there are none."""
    try:
        with torch.enable_grad():
            out = copy.deepcopy(module).cpu().float().eval().requires_grad_()(x)
    except (RuntimeError, ValueError, IndexError, TypeError) as error:
        raise DataError(
            f"The {role} cannot take rows of shape {tuple(x.shape[1:])} and type {x.dtype}: "
            f"{str(error).splitlines()[0]}. Change its first layer or the data. A frame arrives "
            "encoded, with a feature for each class; an array arrives as it is."
        ) from error
    if not isinstance(out, Tensor) or out.shape[:1] != x.shape[:1]:
        raise DataError(f"The {role} must return one tensor, with a row for each row of input.")
    return out.reshape(len(x), -1)


def gives_probabilities(out: Tensor) -> bool:
    """Whether the last operation behind these outputs, reshaping aside, squashes them."""
    node: Any = out.grad_fn
    while node and node.name().startswith(("View", "Reshape", "Squeeze", "Unsqueeze", "Select")):
        node = node.next_functions[0][0]
    return node is not None and node.name().startswith(("Sigmoid", "Softmax"))


class Adopted(Network):
    """Parameters in `layers` (all, if None) become sites under their own names.

    A weight gets noise per row if one ungrouped linear or convolutional layer is all that uses
    it, with rows on the first axis. Every other weight gets one draw per batch. With `pretrained`,
    priors are centred on the present values and everything else is frozen.

    The copy stays in evaluation mode, since the guide supplies the noise. Batch normalisation
    uses each batch's statistics in training, and `refresh` sets the running ones.
    """

    vectorised = False

    def __init__(
        self, module: nn.Module, example: Tensor, layers: Sequence[str] | None, pretrained: bool
    ) -> None:
        super().__init__()
        self.module = copy.deepcopy(module).cpu().float().eval()
        self.learning_rate, self.init_scale = (1e-3, 1e-3) if pretrained else (3e-3, 3e-3)
        chosen = self._choose(layers)
        watches = [_Watch(chosen, rows) for rows in (3, 5)]
        for watch, rows in zip(watches, (3, 5), strict=True):
            with watch, torch.no_grad():
                self.module(example[:1].repeat_interleave(rows, 0))
        self._routed = sorted(watches[0].once_per_row() & watches[1].once_per_row())
        first = next((name for name in watches[0].uses if chosen[name].dim() > 1), None)
        matrices = (name for name, value in self.module.named_parameters() if value.dim() > 1)
        if next(matrices, None) not in chosen:
            first = None
        self.sites = [self._site(name, name == first, pretrained) for name in chosen]
        self._padded = {
            f"{path}.weight".lstrip("."): layer
            for path, layer in self.module.named_modules()
            if isinstance(layer, nn.Embedding) and layer.padding_idx is not None
        }
        self._from_scratch = [
            layer
            for layer in self.module.modules()
            if not pretrained and all(p.requires_grad for p in layer.parameters())
        ]
        self._demote(chosen, pretrained)
        norms = (layer for layer in self.module.modules() if isinstance(layer, _BatchNorm))
        self._norms = [] if pretrained else [norm for norm in norms if norm.track_running_stats]

    def _choose(self, layers: Sequence[str] | None) -> Weights:
        """By their first names. With no layers named, what the user froze stays frozen."""
        parameters: Weights = dict(self.module.named_parameters())
        if not parameters:
            raise DataError("The network has no parameters to put a prior on.")
        if layers is None:
            return {n: p for n, p in parameters.items() if p.requires_grad} or parameters
        aliases, wanted = dict(self.module.named_parameters(remove_duplicate=False)), set()
        for layer in layers:
            inside = {id(p) for name, p in aliases.items() if f"{name}.".startswith(f"{layer}.")}
            if not inside:
                known = dict.fromkeys(name.rpartition(".")[0] for name in aliases)
                raise DataError(
                    f"The network has no layer {layer!r} with parameters. "
                    f"Its layers are {', '.join(map(repr, known))}."
                )
            wanted |= inside
        return {name: p for name, p in parameters.items() if id(p) in wanted}

    def _site(self, name: str, reads_inputs: bool, pretrained: bool) -> Weight:
        path, _, leaf = name.rpartition(".")
        owner, shape = self.module.get_submodule(path), self.module.get_parameter(name).shape
        start = partial(getattr, owner, leaf)
        centre = start if pretrained or isinstance(owner, _NORMS) else None
        site = partial(Weight, name, tuple(shape), lambda: start().clone(), centre=centre)
        if isinstance(owner, nn.Embedding | nn.EmbeddingBag):
            return site(1, 0, True)
        if len(shape) < 2 or isinstance(owner, _NORMS):
            return site()
        if isinstance(owner, nn.modules.conv._ConvTransposeNd):
            return site(shape.numel() // shape[1], 0, reads_inputs)
        return site(shape[1:].numel(), 1, reads_inputs)

    def _demote(self, chosen: Weights, pretrained: bool) -> None:
        """Turn the parameters that are no longer trained directly into buffers, ties kept."""
        sampled = {id(value) for value in chosen.values()}
        buffers: dict[int, Tensor] = {}
        for owner in self.module.modules():
            for leaf, value in list(owner.named_parameters(recurse=False, remove_duplicate=False)):
                if id(value) in sampled or pretrained or not value.requires_grad:
                    delattr(owner, leaf)
                    only_a_start = id(value) in sampled and not isinstance(owner, _NORMS)
                    buffer = buffers.setdefault(id(value), value.detach())
                    owner.register_buffer(leaf, buffer, persistent=pretrained or not only_a_start)

    def _run(self, weights: Weights, x: Tensor, batch_statistics: bool, track: bool) -> Tensor:
        for norm in self._norms:
            norm.training, norm.track_running_stats = batch_statistics, track
        weights = dict(weights)
        for name in sorted(self._padded.keys() & weights.keys()):
            layer = self._padded[name]
            padding = torch.arange(len(layer.weight), device=x.device).eq(layer.padding_idx or 0)
            weights[name] = torch.where(padding[:, None], layer.weight, weights[name])
        with _Route([weights[name] for name in self._routed]):
            return functional_call(self.module, weights, (x,)).reshape(len(x), -1)

    def forward(self, weights: Weights, x: Tensor) -> Tensor:
        return self._run(
            weights, x, batch_statistics=self.training, track=not (self.training and self.stateless)
        )

    def train(self, mode: bool = True) -> "Adopted":
        self.training = mode
        return self

    def restart(self) -> None:
        for layer in self._from_scratch:
            getattr(layer, "reset_parameters", lambda: None)()

    def refresh(self, draw: Callable[[], Weights], x: Tensor) -> None:
        if self._norms:
            for norm in self._norms:
                norm.momentum = 1.0
            weights = {name: value[0] for name, value in draw().items()}
            self._run(weights, x, batch_statistics=True, track=True)
