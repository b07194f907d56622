"""The training loop: members, their batches, and blocks of steps."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor
from tqdm.auto import tqdm

from zoo.compile import noise
from zoo.core.member import REFRESHING_ROWS, Member, Terms
from zoo.data.rows import Loader, RowSource
from zoo.errors import DataError, TrainingError, notify
from zoo.inference.step import Gradient, State, Step, corrected, flatten, groups_of, load, make_step
from zoo.runtime.isolation import isolated
from zoo.runtime.ranks import Ranks

BLOCK = 100
"""Steps between looks at the loss. Fewer lose less to a divergence, and cost more overhead."""
RETRIES = 3
"""Halvings of the rate for a block that diverges. More would hide a rate that is far too high."""


class Snapshot(NamedTuple):
    """The weights and the optimiser at some step, with the regularisers that they were under."""

    state: State
    average: Tensor
    hyperparameters: dict[str, float]


class ResumePoint(NamedTuple):
    """All that a run needs to go on from the end of a block exactly as it would have."""

    snapshot: Snapshot
    steps: int
    slowdown: float
    generator: Tensor
    position: list[Tensor]
    reports: tuple[Tensor, ...]


class TrainingLoop:
    """Trains `members` side by side. `hyperparameters` holds `kl_weight`, `beta` and their own.

    `data` is the sample of the `source`. `batch_size` counts over all `ranks`.
    Steps run where `device_copy`, of the first member, is. Members and data do not move.
    """

    def __init__(
        self,
        members: Sequence[Member],
        source: RowSource,
        *,
        batch_size: int,
        path: str,
        seed: int,
        bar: "tqdm[Any] | None" = None,
        ranks: Ranks = Ranks(),  # noqa: B008
        device_copy: Member | None = None,
    ) -> None:
        if batch_size < ranks.size:
            raise DataError(
                f"A batch of {batch_size} rows cannot be shared among {ranks.size} ranks. "
                "Raise batch_size, or start fewer processes."
            )
        self.members, self.data, self.batch_size = members, source.sample, batch_size
        self.ranks, self._bar = ranks, bar
        self._generator = torch.Generator().manual_seed(seed)
        traced = members[0] if device_copy is None else device_copy
        self.device = traced.model.device
        self.loader = Loader(source, batch_size, self._generator, ranks, self.device)
        data = self.loader.data
        self.loader.train_on([torch.arange(len(data))] * len(members))
        self.hyperparameters = {"kl_weight": 1.0, "beta": members[0].model.beta}
        self.hyperparameters |= {
            name: float(buffer) for name, buffer in members[0].hyperparameters().items()
        }
        self.state = State.start(
            torch.stack([flatten(member) for member in members]).to(self.device), groups_of(traced)
        )
        self.average, self.averaging = self.state.parameters, 0.0
        """What members are given: a running mean over about the share `averaging` of the steps."""
        self.steps, self.slowdown = 0, 1.0
        self.warm_up = 1
        """Steps over which both KL weights rise from zero, so that no unit is pruned unused."""
        self._reports: tuple[Tensor, ...] = ()
        self.after_block: Callable[[], None] = lambda: None
        with isolated(seed):
            self._step = self._make_step(traced, path)
        self.path = self._step.path

    def _make_step(self, traced: Member, path: str) -> Step:
        data, count = self.loader.data, len(self.members)
        rows = (torch.arange(self.loader.rank_batch) % len(data)).repeat(count, 1).to(self.device)
        gradient = Gradient(traced, data[rows[0]])
        self._noise_sizes = [count * size for size in gradient.noise_sizes]
        vectors = [data.y.new_full((size,), 0.5) for size in self._noise_sizes]
        example = [*self.state, data.y.new_zeros(2), self._hyperparameter_values(), *vectors]
        example += [rows, *data.fields().values()]
        exchange = self._exchange if self.ranks.size > 1 else None
        return make_step(gradient, example, path, lambda: self.say("compiling"), exchange)

    def say(self, stage: str) -> None:
        if self._bar is not None:
            self._bar.set_description_str(stage)

    def _exchange(self, grads: Tensor) -> None:
        # Each rank's loss holds the whole prior, so a weighted mean counts it once.
        self.ranks.average(grads, self.loader.weight)

    def _hyperparameter_values(self) -> Tensor:
        weight, *others = self.hyperparameters.values()
        return self.loader.data.y.new_tensor(
            [[weight / rows, *others] for rows in self.loader.counts]
        )

    def advance(self, rates: Tensor) -> None:
        """Take a step at each learning rate."""
        for block in rates.split(BLOCK) if len(rates) else ():
            (self.state, self.average), reports = self._sound_block(block)
            self.steps += len(reports)
            self._reports += (reports.mean(1).cpu(),)
            if len(reports) < len(block):  # Its steps count, but no run could be resumed from here.
                raise KeyboardInterrupt
            if self._bar is not None:
                self._bar.set_postfix_str(f"loss {reports[..., 0].mean():.4g}", refresh=False)
                self._bar.update(len(block))
            self.after_block()

    def mark(self) -> ResumePoint:
        position = self._generator.get_state(), self.loader.tell()
        return ResumePoint(self.snapshot(), self.steps, self.slowdown, *position, self._reports)

    def return_to(self, mark: ResumePoint) -> None:
        self.restore(mark.snapshot)
        self.steps, self.slowdown, self._reports = mark.steps, mark.slowdown, mark.reports
        self._generator.set_state(mark.generator)
        self.loader.seek(mark.position)

    def _sound_block(self, rates: Tensor) -> tuple[tuple[State, Tensor], Tensor]:
        """A block that diverges is retried at a lower rate."""
        before = self.slowdown
        for _ in range(RETRIES + 1):
            state, reports = self._block(rates * self.slowdown)
            if state[1].isfinite().all() and reports[..., 0].isfinite().float().mean() > 0.9:
                break
            self.slowdown /= 2
        else:
            raise TrainingError(
                f"The loss diverged near step {self.steps + 1:,}: it or its gradient was not "
                f"finite, even at 1/{2**RETRIES} of the learning rate. Lower `lr`, or look for "
                "extreme values in the data and leave `standardize` on."
            )
        if self.slowdown < before:
            notify(
                f"The loss was not finite near step {self.steps + 1:,}, so training stepped "
                f"back and goes on at 1/{1 / self.slowdown:.0f} of the learning rate."
            )
        return state, reports

    def _block(self, rates: Tensor) -> tuple[tuple[State, Tensor], Tensor]:
        """The state and mean weights after these steps, and their reports. Ctrl-C cuts it short."""
        count, generator = len(rates), self._generator
        batches = self.loader.take(count)
        numbers = self.steps + 1 + torch.arange(count)
        rates = corrected(rates, numbers).to(self.loader.data.y)
        if self.ranks.size > 1:  # Noise of a rank's own, which leaves the shared generator in step.
            generator = torch.Generator().manual_seed(self.next_seed() + self.ranks.rank)
        windows = noise.windows(self._noise_sizes, count, generator, self.device)
        hyperparameters = self._hyperparameter_values().repeat(count, 1, 1)
        weights = hyperparameters[..., :2].clone()
        hyperparameters[..., :2] *= (
            (numbers / self.warm_up).clamp(max=1).to(hyperparameters)[:, None, None]
        )
        run, constants, _ = self._step
        state: Sequence[Tensor] = self.state
        average, reports = self.average, []
        with suppress(KeyboardInterrupt), isolated(self.next_seed() + self.ranks.rank):
            for batch, rate, values, vectors in zip(
                batches, rates, hyperparameters, windows, strict=True
            ):
                *state, report = run([*state, rate, values, *vectors, *batch, *constants])
                reports.append(report)
                span = self.averaging * (self.steps + len(reports))
                average = average.lerp(state[0], 1 / (1 + span)) if span else state[0]
        if not reports:
            raise KeyboardInterrupt
        terms, weights = Terms(*torch.stack(reports).unbind(-1)), weights[: len(reports)]
        return (State(*state), average), torch.stack([terms.loss(*weights.unbind(-1)), *terms], -1)

    def next_seed(self) -> int:
        return int(torch.randint(2**62, (), generator=self._generator))

    def snapshot(self) -> Snapshot:
        return Snapshot(self.state, self.average, dict(self.hyperparameters))

    def restore(self, snapshot: Snapshot) -> None:
        self.state, self.average = snapshot.state, snapshot.average
        self.hyperparameters = dict(snapshot.hyperparameters)

    def updated(self, refresh: bool = True) -> Sequence[Member]:
        """The members, brought up to date."""
        for member, parameters, trained_on in zip(
            self.members, self.average, self.loader.rows, strict=True
        ):
            load(member, parameters)
            for name, buffer in member.hyperparameters().items():
                buffer.fill_(self.hyperparameters[name])
            if refresh:
                with isolated(0), torch.no_grad():
                    rows = trained_on[torch.randperm(len(trained_on))[:REFRESHING_ROWS]]
                    member.refresh(self.data[rows])
        return self.members

    @property
    def history(self) -> Mapping[str, Any]:
        """Per step and in nats, averaged over members: see `objective.Terms`."""
        columns = torch.cat(self._reports).T.numpy().copy()
        return dict(zip(("loss", "likelihood", "local_kl", "kl"), columns, strict=True))
