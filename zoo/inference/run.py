"""The training loop: members, their batches, and blocks of steps."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from tqdm.auto import tqdm

from zoo.data.messages import notify
from zoo.errors import TrainingError
from zoo.inference import noise
from zoo.inference.gradient import Gradient, flatten, load
from zoo.inference.isolation import isolated
from zoo.inference.objective import Terms
from zoo.inference.pair import Pair
from zoo.inference.step import State, corrected, make_step

BLOCK = 100
"""Steps between looks at the loss."""
RETRIES = 3


class Batches:
    """Equal batches from one shuffled pass over the rows after another.

    A batch may straddle two passes, so its shape never depends on the row count.
    """

    def __init__(self, rows: Tensor, generator: torch.Generator) -> None:
        self.rows, self._generator, self._ahead = rows, generator, rows[:0]

    def take(self, count: int) -> Tensor:
        if len(self._ahead) < count:
            passes = -((len(self._ahead) - count) // len(self.rows))
            orders = (
                torch.randperm(len(self.rows), generator=self._generator) for _ in range(passes)
            )
            self._ahead = torch.cat([self._ahead, *(self.rows[order] for order in orders)])
        taken, self._ahead = self._ahead[:count], self._ahead[count:]
        return taken


class Snapshot(NamedTuple):
    state: State
    dials: dict[str, float]


class Run:
    """Trains `pairs` side by side. `dials` holds `kl_weight`, `beta` and those of the pairs."""

    def __init__(
        self,
        pairs: Sequence[Pair],
        x: Tensor,
        y: Tensor,
        *,
        batch_size: int,
        path: str,
        seed: int,
        bar: "tqdm[Any] | None" = None,
    ) -> None:
        self.pairs, self.x, self.y, self.batch_size = pairs, x, y, batch_size
        self._bar = bar
        self._generator = torch.Generator().manual_seed(seed)
        self.dials = {"kl_weight": 1.0, "beta": pairs[0].model.beta}
        self.dials |= {name: float(dial) for name, dial in pairs[0].dials().items()}
        self.state = State.start(torch.stack([flatten(pair) for pair in pairs]))
        self.steps, self._slowdown = 0, 1.0
        self.warm_up = 1
        """Steps over which both KL weights rise from zero, so that no unit is pruned unused."""
        self._reports: list[Tensor] = []
        self.train_on([torch.arange(len(x))] * len(pairs))
        rows = (torch.arange(batch_size) % len(x)).repeat(len(pairs), 1).to(x.device)
        with isolated(seed):
            gradient = Gradient(pairs[0], x[rows[0]], y[rows[0]])
            self._noise_sizes = [len(pairs) * size for size in gradient.noise_sizes]
            vectors = [y.new_full((size,), 0.5) for size in self._noise_sizes]
            example = [*self.state, x, y, rows, y.new_zeros(()), self._dial_values(), *vectors]
            self._step = make_step(gradient, example, path, lambda: self.say("compiling"))
        self.path = self._step.path

    def say(self, stage: str) -> None:
        if self._bar is not None:
            self._bar.set_description_str(stage)

    def train_on(self, rows: Sequence[Tensor]) -> None:
        """Give each member its training rows."""
        self._batches = [Batches(own, self._generator) for own in rows]

    def _dial_values(self) -> Tensor:
        weight, *others = self.dials.values()
        return self.y.new_tensor([[weight / len(own.rows), *others] for own in self._batches])

    def advance(self, rates: Tensor) -> None:
        """Take a step at each learning rate. A block that diverges is retried at a lower one."""
        for block in rates.split(BLOCK):
            slowdown = self._slowdown
            for _ in range(RETRIES + 1):
                state, reports = self._block(block * self._slowdown)
                losses = reports[..., 0]
                if state.parameters.isfinite().all() and losses.isfinite().float().mean() > 0.9:
                    break
                self._slowdown /= 2
            else:
                raise TrainingError(
                    f"The loss diverged near step {self.steps + 1:,}: it or its gradient was not "
                    f"finite, even at 1/{2**RETRIES} of the learning rate. Lower `lr`, or look for "
                    "extreme values in the data and leave `standardize` on."
                )
            if self._slowdown < slowdown:
                notify(
                    f"The loss was not finite near step {self.steps + 1:,}, so training stepped "
                    f"back and goes on at 1/{1 / self._slowdown:.0f} of the learning rate."
                )
            self.state, self.steps = state, self.steps + len(block)
            self._reports.append(reports.mean(1).cpu())
            if self._bar is not None:
                self._bar.set_postfix_str(f"loss {float(losses.mean()):.4g}", refresh=False)
                self._bar.update(len(block))

    def _block(self, rates: Tensor) -> tuple[State, Tensor]:
        count, device = len(rates), self.x.device
        taken = [own.take(count * self.batch_size).view(count, -1) for own in self._batches]
        numbers = self.steps + 1 + torch.arange(count)
        rates = corrected(rates, numbers).to(self.y)
        windows = noise.windows(self._noise_sizes, count, self._generator, device)
        dials = self._dial_values().repeat(count, 1, 1)
        weights = dials[..., :2].clone()
        dials[..., :2] *= (numbers / self.warm_up).clamp(max=1).to(dials)[:, None, None]
        batches, (run, constants, _) = torch.stack(taken, 1).to(device), self._step
        state: Sequence[Tensor] = self.state
        data, reports = (self.x, self.y), []
        with isolated(self.next_seed()):
            for rows, rate, own, vectors in zip(batches, rates, dials, windows, strict=True):
                *state, report = run([*state, *data, rows, rate, own, *vectors, *constants])
                reports.append(report)
        terms = Terms(*torch.stack(reports).unbind(-1))
        return State(*state), torch.stack([terms.loss(*weights.unbind(-1)), *terms], -1)

    def next_seed(self) -> int:
        return int(torch.randint(2**62, (), generator=self._generator))

    def snapshot(self) -> Snapshot:
        return Snapshot(self.state, dict(self.dials))

    def restore(self, snapshot: Snapshot) -> None:
        self.state, self.dials = snapshot.state, dict(snapshot.dials)

    def members(self) -> Sequence[Pair]:
        """The pairs, brought up to date."""
        for pair, parameters, own in zip(
            self.pairs, self.state.parameters, self._batches, strict=True
        ):
            load(pair, parameters)
            for name, dial in pair.dials().items():
                dial.fill_(self.dials[name])
            with isolated(0), torch.no_grad():
                rows = own.rows[torch.randperm(len(own.rows))[:1024]]
                pair.model.network.refresh(pair.mean_weights, self.x[rows])
        return self.pairs

    @property
    def history(self) -> Mapping[str, Any]:
        """Per step and in nats, averaged over members: see `objective.Terms`."""
        columns = torch.cat(self._reports).T.numpy().copy()
        return dict(zip(("loss", "likelihood", "local_kl", "kl"), columns, strict=True))
