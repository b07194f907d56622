"""A user's `nn.Module` as a Bayesian network: how it is called, and the priors on its copy.

A weight gets noise per row if one ungrouped `Linear`, `Conv1d` or `Conv2d` call is all that uses
it. Tied, recurrent, embedding and normalisation weights get one draw per batch, which is as correct
and noisier.
"""

import copy
import inspect
import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.func import functional_call
from torch.overrides import TorchFunctionMode

import guides
from zoo.core.head import Head
from zoo.core.networks import Network
from zoo.core.priors import Weight
from zoo.data.batch import Parts, Weights
from zoo.errors import DataError, first_line
from zoo.runtime.isolation import temporarily, tensors_in


def arguments(module: nn.Module, x: Tensor, parts: Parts) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """A dict of inputs is given by keyword, or whole if `forward` has no place for its names."""
    if not parts:
        return (x,), {}
    pieces = x.split([math.prod(shape) for _, shape, _ in parts], 1)
    named = {
        name: piece.to(getattr(torch, dtype)).contiguous().view(len(x), *shape)
        for (name, shape, dtype), piece in zip(parts, pieces, strict=True)
    }
    signature = inspect.signature(module.forward)
    try:
        signature.bind(**named)
    except TypeError:
        if not named.keys() & signature.parameters.keys():
            return (named,), {}
    return (), named


def logits(out: Any) -> Any:
    """The outputs among what a module returns: its `logits`, its only entry, or a tuple's first."""
    if isinstance(out, Mapping):
        return next(iter(out.values())) if len(out) == 1 else out.get("logits")
    if hasattr(out, "logits"):
        return out.logits
    return out[0] if isinstance(out, tuple | list) and out else out


def outputs_of(module: nn.Module, x: Tensor, role: str = "network", parts: Parts = ()) -> Tensor:
    """A copy's outputs (rows, width) for `x`, or a `DataError` that says why there are none."""
    args, named = arguments(module, x, parts)
    try:
        with torch.enable_grad():
            out = copy.deepcopy(module).cpu().float().eval().requires_grad_()(*args, **named)
    except (RuntimeError, ValueError, LookupError, TypeError, AssertionError) as error:
        rows = ", ".join(f"{name} of shape {shape}" for name, shape, _ in parts)
        rows = rows or f"rows of shape {tuple(x.shape[1:])} and type {x.dtype}"
        raise DataError(
            f"The {role} cannot take {rows}: {first_line(error)}. Change "
            "its first layer or the data. A frame arrives encoded, with a feature for each class; "
            "an array arrives as it is."
        ) from error
    if not isinstance(found := logits(out), Tensor) or found.shape[:1] != x.shape[:1]:
        given = f" It gives {', '.join(map(str, out))}." if isinstance(out, Mapping) else ""
        raise DataError(
            f"The {role} must return a tensor with a row for each row of input: alone, first in "
            f"a tuple, or as `logits`.{given}"
        )
    return found.reshape(len(x), -1)


def gives_probabilities(out: Tensor) -> bool:
    """Whether the last operation behind these outputs, reshaping aside, squashes them."""
    node: Any = out.grad_fn
    while node and node.name().startswith(("View", "Reshape", "Squeeze", "Unsqueeze", "Select")):
        node = node.next_functions[0][0]
    return node is not None and node.name().startswith(("Sigmoid", "Softmax"))


_AT_ONCE = 1 << 20
"""Input values sent through the frozen layers in one call. More are quicker, and take memory."""
_MOST_FEATURES = 1 << 27
"""Frozen features that are kept in memory. Beyond this they are computed again at each use."""
# torch's shared base classes are private, so they are reached through public ones.
_BatchNorm: Any = nn.BatchNorm1d.__base__
_NORMS = (_BatchNorm.__base__, nn.LayerNorm, nn.GroupNorm, nn.RMSNorm)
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
        if tensors_in(result):
            ids = [id(leaf) for leaf in tensors_in((args, kwargs))]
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


def _is_trained(layer: nn.Module, chosen: Weights) -> bool:
    sampled = {id(value) for value in chosen.values()}
    return all(value.requires_grad or id(value) in sampled for value in layer.parameters())


class BayesianModule(Network):
    """Parameters in `layers` (all, if None) become sites under their own names.

    With `per_row`, a weight gets noise per row if one ungrouped linear or convolutional layer is
    all that uses it, with rows on the first axis. Every other weight gets one draw per batch. With
    `pretrained`, priors are centred on the present values and everything else is frozen.

    The copy stays in evaluation mode, since the guide supplies the noise. Batch normalisation that
    is not frozen uses each batch's statistics in training, and `tracking` sets running ones.
    """

    vectorised = False
    _example: Tensor

    def __init__(
        self,
        module: nn.Module,
        example: Tensor,
        layers: Sequence[str] | None,
        pretrained: bool,
        parts: Parts = (),
        per_row: bool = True,
    ) -> None:
        super().__init__()
        self._parts, self._heads = parts, dict[int, Head | None]()
        self.register_buffer("_example", example.clone(), persistent=False)
        self.module = copy.deepcopy(module).cpu().float().eval()
        self.learning_rate, self.init_scale = (1e-3, 1e-3) if pretrained else (3e-3, 3e-3)
        chosen = self._choose(layers)
        watches = [_Watch(chosen, rows) for rows in (3, 5)]
        for watch, rows in zip(watches, (3, 5), strict=True):
            args, named = arguments(self.module, example[:1].repeat_interleave(rows, 0), parts)
            with watch, torch.no_grad():
                self.module(*args, **named)
        once = watches[0].once_per_row() & watches[1].once_per_row()
        self._routed = sorted(once) if per_row else []
        first = next((name for name in watches[0].uses if chosen[name].dim() > 1), None)
        matrices = [name for name, value in self.module.named_parameters() if value.dim() > 1]
        first = first if matrices and matrices[0] in chosen else None
        self.sites = [self._site(name, name == first, pretrained) for name in chosen]
        self._padded = {
            f"{path}.weight".lstrip("."): layer
            for path, layer in self.module.named_modules()
            if isinstance(layer, nn.Embedding) and layer.padding_idx is not None
        }
        every = list(self.module.modules())
        trained = [] if pretrained else every
        self._from_scratch = [layer for layer in trained if _is_trained(layer, {})]
        self._all_norms = [layer for layer in every if isinstance(layer, _BatchNorm)]
        tracking = (norm for norm in self._all_norms if norm.track_running_stats)
        self._norms = [norm for norm in tracking if not pretrained and _is_trained(norm, chosen)]
        self.is_normalised = bool(self._norms)
        self._recurrent = any(isinstance(layer, nn.RNNBase) for layer in every)
        self._demote(chosen, pretrained)
        self._cuts = [frozenset([*chosen, *dict(self.module.named_parameters())])]
        """For each cut, the tensors that come after it."""
        self.has_backbone = not self._cuts[0].issuperset(matrices)
        ranks = sorted(len(site.shape) for site in self.sites)
        self.is_head = self.has_backbone and ranks in ([2], [1, 2]) and self._cuts[0] == {*chosen}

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
        if getattr(owner, "transposed", False):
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

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "BayesianModule":
        """torch moves each buffer apart, which would untie those that are one tensor."""
        moved: dict[int, tuple[Tensor, Tensor]] = {}

        def once(value: Tensor) -> Tensor:
            if isinstance(value, nn.Parameter):  # moved in place
                return fn(value)
            if id(value) not in moved:
                moved[id(value)] = value, fn(value)
            return moved[id(value)][1]

        self._heads.clear()
        return super()._apply(once, recurse)

    def _tensors(self, weights: Weights) -> Weights:
        """These weights, with embeddings' padding as it was, and the module's other tensors."""
        weights = dict(weights)
        for name in sorted(self._padded.keys() & weights.keys()):
            layer = self._padded[name]
            padding = torch.arange(len(layer.weight), device=layer.weight.device)
            padding = padding.eq(layer.padding_idx or 0)[:, None]
            weights[name] = torch.where(padding, layer.weight, weights[name])
        return dict([*self.module.named_parameters(), *self.module.named_buffers()]) | weights

    def _whole(
        self, tensors: Mapping[str, Tensor], x: Tensor, batch: bool = False, track: bool = True
    ) -> Tensor:
        """With `batch`, normalisation uses its statistics, and keeps them if it is to `track`."""
        for norm in self._norms:
            norm.training, norm.track_running_stats = batch, track
        out = functional_call(self.module, dict(tensors), *arguments(self.module, x, self._parts))
        return logits(out).reshape(len(x), -1)

    def forward(self, weights: Weights, x: Tensor) -> Tensor:
        tensors, cut = self._tensors(weights), x.dim() - self._example.dim() - 2
        routed = _Route([tensors[name] for name in self._routed])
        with routed, _without_cudnn() if self._recurrent else nullcontext():
            if cut < 0:
                track = not (self.training and self.stateless)
                return self._whole(tensors, x, self.training, track)
            head = self._head(cut)
            assert head is not None
            return head(tensors, x)

    def _head(self, cut: int) -> Head | None:
        """What follows the cut with this number. At 0, all before it is frozen."""
        if cut not in self._heads:
            self._heads[cut], tensors = None, self._tensors({})
            spared = (value for name, value in tensors.items() if name not in self._cuts[cut])
            batched = any(norm.running_mean is None for norm in self._all_norms)
            separable = not batched and (cut or not self._norms)
            if separable and any(value.dim() > 1 for value in spared):
                with suppress(RuntimeError, ValueError, LookupError, TypeError, ImportError):
                    self._heads[cut] = Head.of(self._whole, tensors, self._cuts[cut], self._example)
        return self._heads[cut]

    def frozen_features(self, x: Tensor, shared: Weights | None = None) -> Tensor:
        """Features have two axes more than inputs, and as many more as the number of their cut."""
        if len(x.shape) != self._example.dim():
            return x
        cut = 0
        if shared is not None:
            varying = frozenset(site.name for site in self.sites) - shared.keys()
            self._cuts += [varying] * (varying not in self._cuts[1:])
            cut = self._cuts.index(varying, 1)
        if (head := self._head(cut)) is None or len(x) * head.width > _MOST_FEATURES:
            return x
        tensors, example = self._tensors(shared or {}), self._example[:1]
        size = max(1, min(256, _AT_ONCE // example.numel()))
        result = torch.empty(len(x), head.width, device=x[:0].device)
        for start in range(0, len(x), size):
            rows = x[start : start + size].to(example)
            found = head.features(self._whole, tensors, rows)
            if found is None:  # Transformers leaves a mask out if no row has padding.
                found = head.features(self._whole, tensors, torch.cat([rows, example]))
            if found is None:
                return x
            result[start : start + size] = found[: len(rows)]
        return result.view(len(x), *[1] * (example.dim() + cut), -1)

    def train(self, mode: bool = True) -> "BayesianModule":
        self.training = mode
        return self

    def restart(self) -> None:
        for layer in self._from_scratch:
            getattr(layer, "reset_parameters", lambda: None)()

    def tracking(self) -> AbstractContextManager[None]:
        """Running statistics start afresh, and become the mean over the training passes within."""
        for norm in self._norms:
            norm.momentum, norm.track_running_stats = None, True
            norm.reset_running_stats()
        return temporarily(partial(setattr, self, "stateless"), False, self.stateless)


def _without_cudnn() -> AbstractContextManager[None]:
    """Its recurrent layers have no gradient in evaluation mode, and move their weights in place."""
    cudnn = torch.backends.cudnn
    return temporarily(partial(setattr, cudnn, "enabled"), False, cudnn.enabled)
