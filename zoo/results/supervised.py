"""A fit with an outcome."""

from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import torch

from zoo.contracts import Batch
from zoo.data import Table
from zoo.data.reading.sources import native
from zoo.diagnostics import plots, scores
from zoo.errors import DataError
from zoo.options import require_one_of
from zoo.predictive.held_out import spread_out
from zoo.predictive.mixture import Mixture
from zoo.predictive.new_labels import has_new_labels
from zoo.predictive.posterior import PosteriorPredictive, generate
from zoo.preparation.encoding import in_user_units, log_jacobian, scales
from zoo.results.fit import Fit
from zoo.results.generating import inputs_for
from zoo.results.prediction import Prediction

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class OutcomeFit(Fit):
    """Predicts outcomes from inputs."""

    @property
    def _outcomes(self) -> Table:
        assert isinstance(self.schema.outcomes, Table)
        return self.schema.outcomes

    def _posterior(
        self, draws: int | None, seed: int | None, **options: Any
    ) -> PosteriorPredictive:
        if self.model.sites.latent and not options.get("samples"):
            # The latent carries the shape of the outcome's distribution, so it gets most draws.
            options["samples"] = 256
        return super()._posterior(draws, seed, **options)

    def _for_rows(
        self, rows: Batch, draws: int | None, weights: str, seed: int | None
    ) -> PosteriorPredictive:
        require_one_of("weights", weights, ("draws", "mean"))
        members = self._record.members
        if (
            draws is None
            and members[0].is_certain
            and has_new_labels(self.model.layout.labels, rows)
        ):
            draws = 40 * len(members)  # They differ only in the label that they take it for.
        return self._posterior(draws, seed, mean_weights=weights == "mean")

    def _inputs(self, data: Any) -> tuple[Batch, pd.Index]:
        codec = self.schema.inputs
        assert codec is not None
        if isinstance(codec, Table):
            data = native(data, codec.as_text)
        x = torch.as_tensor(codec.features(data))
        if not len(x):
            raise DataError("The data has no rows to predict.")
        index = codec.index(data) if isinstance(codec, Table) else pd.RangeIndex(len(x))
        return Batch.of_inputs(x), index

    def predict(
        self, data: Any, *, draws: int | None = None, weights: str = "draws", seed: int | None = 0
    ) -> Prediction:
        """The predictive distribution. `weights="mean"` makes ordinary dropout's single pass."""
        rows, index = self._inputs(data)
        return Prediction(self._for_rows(rows, draws, weights, seed), rows, self._outcomes, index)

    def evaluate(
        self,
        data: Any,
        y: Any = None,
        *,
        draws: int | None = None,
        weights: str = "draws",
        seed: int | None = 0,
    ) -> dict[str, float]:
        """Scores in the user's units, over the rows that have an outcome.

        `log_likelihood` is the mean per row. Numbers add `rmse`, `crps` and `coverage_90`, and
        classes `accuracy`, `brier` and `ece`. Each is averaged over the outcomes of its kind.
        """
        rows = self._rows(data, y)
        return scores_of(self._for_rows(rows, draws, weights, seed), rows, self._outcomes)

    def generate(self, n: int, given: Any = None, *, seed: int | None = None) -> Any:
        """`n` outcomes for the inputs in `given`, which is one row or `n` rows."""
        values = generate(self._record.members, inputs_for(self.schema, n, given), seed)
        result = self._outcomes.decode(values, sample=True)
        return result[:, 0] if isinstance(result, np.ndarray) and result.shape[1] == 1 else result

    def plot(self, data: Any = None, y: Any = None) -> "Figure":
        """Predictions against `data` or the training rows, or the loss if the fit has neither."""
        if data is None and self._record.data is None:
            return plots.loss(self.history["loss"])
        rows = spread_out(self._rows(data, y))
        x, values = rows.x, rows.y
        outcomes, inputs, posterior = self._outcomes, self.schema.inputs, self._posterior(None, 0)
        numeric = [i for i, column in enumerate(outcomes.columns) if not column.classes]
        if not numeric:
            known = ~values[:, 0].isnan()
            probs = (
                posterior.over_rows(lambda m, _: m.class_probs(0).mean(0), rows[known])
                .cpu()
                .numpy()
            )
            codes = values[known, 0].long().numpy()
            return plots.classification(probs, codes, classes=outcomes.columns[0].classes)
        observed = in_user_units(outcomes, values.numpy())[:, numeric]
        if isinstance(inputs, Table) and x.shape[1] == len(numeric) == 1:
            margin = float(x.max() - x.min()) / 4
            grid = torch.linspace(float(x.min()) - margin, float(x.max()) + margin, 300)[:, None]
            curve = Prediction(posterior, Batch.of_inputs(grid), outcomes, pd.RangeIndex(len(grid)))
            return plots.curve(
                in_user_units(inputs, x.numpy())[:, 0],
                observed[:, 0],
                in_user_units(inputs, grid.numpy())[:, 0],
                curve.mean,
                *curve.interval(),
                curve.epistemic_std,
                x_name=inputs.names[0],
                y_name=outcomes.names[numeric[0]],
            )
        prediction = Prediction(posterior, rows, outcomes, pd.RangeIndex(len(x)))
        mean, low, high = (v.reshape(len(x), -1) for v in (prediction.mean, *prediction.interval()))
        names = [outcomes.names[i] for i in numeric]
        return plots.predicted_against_observed(observed, mean, low, high, names=names)


def scores_of(posterior: PosteriorPredictive, rows: Batch, outcomes: Table) -> dict[str, float]:
    """See `OutcomeFit.evaluate`."""
    values, counts = rows.y, posterior.layout.classes
    labelled = [column for column, count in enumerate(counts) if count]

    def measure(mixture: Mixture, own: torch.Tensor) -> torch.Tensor:
        parts = [mixture.log_prob(own)[:, None]]
        parts += [mixture.class_probs(column).mean(0) for column in labelled]
        if not all(counts):
            parts += [mixture.moments()[0] - own, mixture.crps(own), mixture.covers(own, 0.9)]
        return torch.cat([part.double() for part in parts], 1)

    ends = np.cumsum([1, *(counts[column] for column in labelled)])
    density, *probs, rest = np.split(posterior.over_rows(measure, rows).cpu().numpy(), ends, 1)
    result = {"log_likelihood": np.mean(density[:, 0] + log_jacobian(posterior.layout, values))}
    known = ~values.isnan().cpu().numpy()
    if (cells := known & (np.array(counts) == 0)).any():
        error, crps, covered = np.split(rest, 3, 1)
        unit = scales(outcomes)
        result["rmse"] = np.sqrt(np.mean((error * unit)[cells] ** 2))
        result["crps"] = np.mean((crps * unit)[cells])
        result["coverage_90"] = np.mean(covered[cells])
    pairs = [
        (own[known[:, column]], values[known[:, column], column].long().cpu().numpy())
        for column, own in zip(labelled, probs, strict=True)
        if known[:, column].any()
    ]
    if pairs:
        result["accuracy"] = np.mean([np.mean(p.argmax(1) == codes) for p, codes in pairs])
        result["brier"] = np.mean([scores.brier(*pair) for pair in pairs])
        result["ece"] = np.mean([scores.expected_calibration_error(*pair) for pair in pairs])
    return {name: float(value) for name, value in result.items()}
