"""The one training procedure: rounds of steps under a `Schedule`, of which the best is kept.

What comes next depends only on the schedule and on `Progress`. So a checkpoint that holds the
progress and the loop's state goes on exactly as the run would have.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from zoo.core.schedule import Schedule, cosine
from zoo.errors import TrainingError
from zoo.inference.checkpoint import Checkpoint, Progress, Round
from zoo.inference.holdout import Correction, Holdout, Score
from zoo.inference.laplace import assess_as_normals
from zoo.inference.loop import TrainingLoop
from zoo.predictive.held_out import HeldOutPredictions

_LEAST_GAIN = 0.001
"""Nats a row that count as a gain in a short run. With less, noise would keep it going."""
_FEWEST_TO_JUDGE = 100
"""Steps. In a shorter run the last fifth is too short to show whether it still gains."""


class Result(NamedTuple):
    """What training found out, beside the weights that it left in the members."""

    predictions: HeldOutPredictions | None
    widen: Tensor
    """The calibration's factor for each column, which the members do not hold yet."""
    scores: list[tuple[int, float]]
    """The step and the held-out log density at the end of each round."""
    last_gain: float | None
    """What the last fifth of the run added to the score, if the score could have stopped it."""
    laplace_spread: float
    interrupted: bool = False


def train(
    loop: TrainingLoop,
    schedule: Schedule,
    holdout: Holdout | None = None,
    checkpoint: Checkpoint | None = None,
) -> Result:
    """Train the loop's members. With no held-out rows, a round is scored by its training loss.

    After the first step, Ctrl-C ends training with the best weights so far.
    """
    run = _Run(loop, schedule, holdout, checkpoint)
    with loop.ranks.stopping_together() as check:

        def after_block() -> None:
            if checkpoint:
                checkpoint.update(loop.mark(), run.progress)
            check()

        loop.after_block = after_block
        try:
            return run.complete()
        except KeyboardInterrupt:
            if not loop.steps:
                raise
            if checkpoint:
                checkpoint.save()
    return run.best_after_interrupt()


class _Run:
    def __init__(
        self,
        loop: TrainingLoop,
        schedule: Schedule,
        holdout: Holdout | None,
        checkpoint: Checkpoint | None,
    ) -> None:
        self.loop, self.schedule, self.holdout = loop, schedule, holdout
        self._checkpoint = checkpoint
        self._result: Result | None = None
        loop.hyperparameters |= schedule.regularised(1.0)
        loop.averaging = schedule.averaging
        loop.warm_up = max(1, int(schedule.warm_up * sum(schedule.cycles[:1])))
        self._start, plain = loop.snapshot(), torch.ones(loop.data.y.shape[-1])
        if checkpoint and (stored := checkpoint.stored(loop.device)):
            loop.return_to(stored[0])
            self.progress = stored[1]
            return
        # A constant rate may never better the start, as when an update brings nothing new.
        score = self._score(plain) if holdout and not schedule.cycles else Score(-math.inf, plain)
        strength = min(1.0, score.unexplained) if schedule.seen_rows else 1.0
        first = Round(0, score.log_density, strength)
        self.progress = Progress((first,), plain, 0, self._start, score.widen)

    def complete(self) -> Result:
        loop = self.loop
        loop.say("training")
        while len(rates := self._next_rates()):
            last = self.progress.rounds[-1]
            loop.hyperparameters |= self.schedule.regularised(last.strength)
            loop.advance(rates[loop.steps - last.steps :])
            self._end_round()
        resumed = loop.mark() if loop.steps > self.progress.rounds[-1].steps else None
        result = self._result = self._assess()
        if self.schedule.refit:
            loop.say("finishing")
            if self.holdout:
                loop.loader.train_on([torch.arange(len(loop.data))] * len(loop.members))
            if resumed:
                loop.return_to(resumed)
            self._refit()
        _refuse_blow_up(loop.history["loss"])
        if self._checkpoint:
            self._checkpoint.save()
        loop.updated()
        return result

    def best_after_interrupt(self) -> Result:
        """The best of the finished rounds and the one that was cut short."""
        loop, result = self.loop, self._result
        if self.holdout:
            Correction.none(self.progress.widen).apply(loop.members)
        if result is None:
            if len(self._next_rates()) and loop.steps > self.progress.rounds[-1].steps:
                self._end_round()
            result = self._assess()
        if self.holdout:  # A refit that was cut short has no unseen rows to be scored on.
            loop.restore(self.progress.kept)
        loop.updated()
        return result._replace(interrupted=True)

    def _next_rates(self) -> Tensor:
        """Empty if the schedule has run out, or the last third of the run gained nothing."""
        rounds, schedule = self.progress.rounds, self.schedule
        best = gained = rounds[0]
        # A training loss is noisier than a held-out score, and a gain must stand out from that.
        noise = 0.0 if self.holdout or len(rounds) < 2 else loss_error(self._late(*rounds[-2:]))
        for each in rounds:
            best = max(best, each, key=lambda one: one.score)
            least = max(_LEAST_GAIN, schedule.least_gain * each.steps) + noise
            if best.score > gained.score + least:
                gained = best._replace(steps=each.steps)
        steps, patience = rounds[-1].steps, schedule.patience
        if patience is not None and steps - gained.steps >= max(patience, gained.steps // 2):
            return torch.zeros(0)
        return schedule.rates(len(rounds) - 1, steps, rounds[-1].strength)

    def _late(self, before: Round, ended: Round) -> Tensor:
        """The loss in the last quarter of a round."""
        loss = torch.as_tensor(self.loop.history["loss"][: ended.steps])
        return loss[-max(1, (ended.steps - before.steps) // 4) :]

    def _score(self, widen: Tensor) -> Score:
        loop, holdout = self.loop, self.holdout
        if holdout is None:
            last = self.progress.rounds[-1]
            return Score(-float(self._late(last, last._replace(steps=loop.steps)).nanmean()), widen)
        loop.updated(refresh=bool(self.schedule.cycles))
        # Ranks that rounded differently could stop at different steps.
        return loop.ranks.first(lambda: holdout.score(widen))

    def _end_round(self) -> None:
        """Score the weights, keep them if none were better, and set the next round's strength."""
        loop, holdout, progress = self.loop, self.holdout, self.progress
        score, rounds = self._score(progress.widen), progress.rounds
        if holdout and self.schedule.augmentations and len(rounds) == 1:
            chosen = loop.ranks.first(lambda: holdout.helpful_augmentations(score.widen))
            loop.hyperparameters |= chosen
        strength = min(rounds[-1].strength * self.schedule.factor, score.unexplained)
        good_enough = max(each.score for each in rounds) - self.schedule.tie
        if not holdout or score.log_density >= good_enough:
            progress = Progress(rounds, score.widen, len(rounds), loop.snapshot(), score.widen)
        ended = Round(loop.steps, score.log_density, strength)
        self.progress = progress._replace(rounds=(*rounds, ended), widen=score.widen)

    def _assess(self) -> Result:
        """Go back to the weights that were kept, and gather what the held-out rows say of them."""
        loop, schedule, rounds = self.loop, self.schedule, self.progress.rounds
        loop.restore(self.progress.kept)
        steps, gain = rounds[-1].steps, None
        judged = schedule.cycles or (self.holdout and steps >= _FEWEST_TO_JUDGE)
        if judged and schedule.patience is not None:
            earlier = max(each.score for each in rounds if each.steps <= 0.8 * steps)
            gain = max(each.score for each in rounds) - earlier
        if self.holdout is None:
            return Result(None, self.progress.widen, [], gain, schedule.laplace_spread)
        if loop.updated()[0].shared.needs_curvature:
            predictions, widen, spread = assess_as_normals(self.holdout, self.progress.kept_widen)
        else:
            (predictions, widen), spread = self.holdout.assess(self.progress.kept_widen), 1.0
        return Result(predictions, widen, [each[:2] for each in rounds[1:]], gain, spread)

    def _refit(self) -> None:
        """Train on every row: one more cycle, or else the kept rounds again from the start."""
        loop, schedule, rounds = self.loop, self.schedule, self.progress.rounds
        begin, kept = rounds[-1].steps, self.progress.kept_round
        if schedule.cycles:
            steps = max(schedule.cycles[0], rounds[kept].steps // 2)
            steps = schedule.steps - begin if schedule.steps else steps
            # With no new rows to learn, a lower rate only has to quieten the optimiser's noise.
            rates = (
                cosine(schedule.lr, steps) if self.holdout else cosine(schedule.lr / 4, 2 * steps)
            )
            loop.advance(rates[loop.steps - begin :])
            return
        if loop.steps == begin:
            loop.restore(self._start)
        loop.averaging *= rounds[kept].steps / (begin + rounds[kept].steps)
        for number, (steps, _, strength) in enumerate(rounds[:kept]):
            loop.hyperparameters |= schedule.regularised(strength)
            loop.advance(schedule.rates(number, steps, strength)[loop.steps - begin - steps :])


def loss_error(loss: Tensor) -> float:
    """The standard error of a difference between two means of so many steps."""
    return float(((loss - loss.nanmean()).square().nanmean() * 2 / len(loss)).sqrt())


def _refuse_blow_up(loss: Sequence[float]) -> None:
    start, end = loss[0], float(torch.as_tensor(loss[-20:]).nanmedian())
    if not end < start + 100 * (1 + abs(start)):
        raise TrainingError(
            f"The loss diverged: it rose from {start:.3g} to {end:.3g} nats per row. Lower `lr`."
        )
