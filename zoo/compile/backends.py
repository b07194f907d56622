"""Two ways to run a traced step: compiled to machine code and cached, or interpreted."""

import hashlib
import logging
import os
import platform
import shutil
import time
import warnings
from collections.abc import Callable, Collection, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, fx

from zoo.errors import notify
from zoo.runtime.files import cache_folder, replacing
from zoo.runtime.isolation import temporarily

Runner = Callable[[list[Tensor]], Sequence[Tensor]]
"""Takes a list of contiguous inputs, which it may empty."""
_MOST_RECENT = 8
"""Interpreted steps kept for later fits. Each saves about a second and holds a graph in memory."""
_RETRY_AFTER = 24 * 3600
"""Seconds for which a failed compile is remembered. Its cause, such as a full disk, may pass."""
_recent: dict[str, Runner] = {}


class CompileError(Exception):
    """The compiler could not build the step."""


def _compiler() -> str | None:
    default = {"Darwin": "clang++", "Windows": "cl"}.get(platform.system(), "g++")
    return shutil.which(os.environ.get("CXX", default))


def has_compiler() -> bool:
    return _compiler() is not None


def interpreted(module: fx.GraphModule, inputs: Sequence[Tensor]) -> Runner:
    """Replay the graph in TorchScript's interpreter, which spares Python's cost per operation."""
    with warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("ignore")  # TorchScript is deprecated and has no successor yet
        try:
            script = torch.jit.trace(module, tuple(t.clone() for t in inputs), check_trace=False)
        except (RuntimeError, AttributeError):  # it lacks batch norm's gradient, or is gone
            script = module

    def run(arguments: list[Tensor]) -> Sequence[Tensor]:
        # Its optimiser rewrites the graph after a few calls, which would change the rounding.
        with (
            nullcontext() if script is module else torch.jit.optimized_execution(False),
            torch.no_grad(),
        ):
            return script(*arguments)

    return run


@dataclass(frozen=True)
class Job:
    """A graph that is built only if no earlier fit has left one under the same `key`.

    The key must determine the computation. Compiled code checks no shapes: call it with inputs
    laid out like these, except for the first axis of those numbered in `any_length`.
    """

    key: str
    build: Callable[[], Any]
    inputs: Sequence[Tensor]
    any_length: Collection[int] = ()
    seeded: bool = False
    """Whether compiled code draws from torch's generator, and not from Inductor's."""
    on_compile: Callable[[], None] = lambda: None

    def runner(self, path: str) -> tuple[Runner, str]:
        """Compiled if `path` asks for that and it can be, or else interpreted; and which it is."""
        if path == "compiled" and (run := self.compiled_if_possible()):
            return run, "compiled"
        name = self._identity()
        _recent[name] = run = _recent.pop(name, None) or interpreted(self.build(), self.inputs)
        for oldest in list(_recent)[:-_MOST_RECENT]:
            _recent.pop(oldest, None)
        return run, "traced"

    def compiled_if_possible(self) -> Runner | None:
        """None comes with a notice that says why."""
        try:
            if has_compiler():
                return self.compiled()
            notify(
                "No C++ compiler was found, so training runs several times slower than it could. "
                "Install g++ (Linux), clang++ (macOS) or Visual Studio's cl (Windows), or name a "
                "compiler in the CXX environment variable."
            )
        except CompileError as error:
            notify(f"The step could not be compiled, so training is slower. {error}")
        return None

    def compiled(self) -> Runner:
        """From the cache, or else by AOTInductor. Raises `CompileError`."""
        device, processor = self.inputs[0].device, sorted(torch.cpu.get_capabilities().items())
        card = torch.cuda.get_device_capability(device) if device.type == "cuda" else None
        machine = platform.system(), platform.libc_ver(), processor, card
        software = torch.__version__, torch.get_num_threads(), Path(__file__).read_bytes()
        path = cache_folder() / f"{self._identity(machine, software)}.pt2"
        # A compile can take a minute to fail, so the failure is kept too, for this compiler.
        failure = path.with_suffix(f".{self._identity(_compiler())}.failed")
        if failure.exists() and time.time() - failure.stat().st_mtime < _RETRY_AFTER:
            raise CompileError(f"{failure.read_text('utf-8')} (Delete {failure} to try again.)")
        try:
            with suppress(RuntimeError):  # a damaged entry is rebuilt
                if path.exists():
                    return _load(path, device)
            self.on_compile()
            path.parent.mkdir(parents=True, exist_ok=True)
            with replacing(path) as scratch:
                _compile(self, scratch)
            return _load(path, device)
        except Exception as error:
            cause = f"{type(error).__name__}: {error}".splitlines()[0]
            with suppress(OSError):
                failure.write_text(cause, "utf-8")
            raise CompileError(cause) from error

    def _identity(self, *more: object) -> str:
        inputs = enumerate(self.inputs)
        layout = [(t.shape[at in self.any_length :], t.dtype, t.device) for at, t in inputs]
        return hashlib.sha256(repr((self.key, layout, more)).encode()).hexdigest()[:32]


_OPTIONS: dict[str, Any] = {
    "pattern_matcher": False,  # it would turn products and sums back into `addmm`, which copies
    "compile_threads": 1,
}


def _thin_product(a: Tensor, b: Tensor) -> Any:
    """With a side of one or two, a product is quicker fused with its neighbours than in BLAS."""
    rows, inner, columns = *a.shape[-2:], b.shape[-1]
    if inner in (1, 2):
        return sum(a[..., :, i, None] * b[..., None, i, :] for i in range(inner))
    if columns <= 2:
        return (a[..., :, None, :] * b.mT[..., None, :, :]).sum(-1)
    if rows <= 2:
        return (a[..., None] * b[..., None, :, :]).sum(-2)
    return NotImplemented


def _product_then_sum(bias: Tensor, a: Tensor, b: Tensor, **scales: Any) -> Any:
    if scales:
        return NotImplemented
    thin = _thin_product(a, b)
    return bias + (a @ b if thin is NotImplemented else thin)


def _bisection(knots: Tensor, values: Tensor, **options: Any) -> Any:
    """Inductor would call torch's `searchsorted` on strided values, which prints a warning."""
    if options or knots.dim() == 1:
        return NotImplemented
    size, below = knots.shape[-1], torch.zeros_like(values, dtype=torch.long)
    for bit in reversed(range(size.bit_length())):
        tried = (below + 2**bit).clamp(max=size)
        below = tried.where(knots.gather(-1, tried - 1) < values, below)
    return below


_DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {
    torch.ops.aten.mm.default: _thin_product,
    torch.ops.aten.bmm.default: _thin_product,
    torch.ops.aten.addmm.default: _product_then_sum,
    torch.ops.aten.searchsorted.Tensor: _bisection,
    # Inductor's vector code has exp(x) - 1, which rounds the mass of a narrow cell to nothing.
    torch.ops.aten.expm1.default: lambda x: (x / 2).tanh() * (x.exp() + 1),
}


def _compile(job: Job, path: Path) -> None:
    from torch._inductor import aoti_compile_and_package

    module, options = job.build(), _OPTIONS | {"fallback_random": job.seeded}
    examples = tuple(
        # A length of one would be taken as fixed.
        torch.cat([tensor[:64], tensor[:1]]) if position in job.any_length else tensor.clone()
        for position, tensor in enumerate(job.inputs)
    )
    shapes: Any = torch.export.ShapesCollection()
    for position in job.any_length:
        shapes[examples[position]] = {0: torch.export.Dim.AUTO}
    with warnings.catch_warnings(), torch.no_grad(), torch.random.fork_rng(devices=[]):
        warnings.simplefilter("ignore")
        program = torch.export.export(module, examples, dynamic_shapes=shapes)
        program = program.run_decompositions(_DECOMPOSITIONS)
        # It warns of each operation, such as a Cholesky factor, that it leaves to torch.
        logger = logging.getLogger("torch._inductor.ir")
        with temporarily(logger.setLevel, logging.ERROR, logger.level):
            aoti_compile_and_package(program, package_path=str(path), inductor_configs=options)


def _load(path: Path, device: torch.device) -> Runner:
    # The public wrapper parses its call signature on every call, which costs more than a step.
    aoti: Any = torch._C._aoti
    # Single-threaded running skips the events that order work on a CUDA stream.
    index, alone = (device.index, False) if device.type == "cuda" else (-1, True)
    run = aoti.AOTIModelPackageLoader(str(path), "model", alone, 1, index).boxed_run
    return run if device.type == "cpu" else lambda inputs: run(aligned(inputs))


def aligned(inputs: Sequence[Tensor]) -> list[Tensor]:
    """A GPU's kernels take inputs to start at a multiple of 16 bytes, as a slice need not.

    The compiled code would copy such an input too, but with a warning in every step.
    """
    return [tensor.clone() if tensor.data_ptr() % 16 else tensor for tensor in inputs]
