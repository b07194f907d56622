"""A fit of all the data, with a latent for each row."""

from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from zoo.data import Images
from zoo.data.sources import native
from zoo.diagnostics import plots
from zoo.errors import DataError
from zoo.inference.held_out import spread_out
from zoo.inference.isolation import isolated
from zoo.inference.posterior import Posterior, generate
from zoo.models.recipe import is_positive, require
from zoo.results.fit import Fit, encode
from zoo.results.units import log_jacobian

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_CHUNK = 4096


class LatentFit(Fit):
    """Generates rows or images, and maps them to and from the first member's latent space."""

    def _generate(self, n: int, noise: bool | None, seed: int | None) -> Tensor:
        if noise is None:
            layout = self.model.layout
            noise = layout.image is None or layout.families[0] == "bernoulli"
        return generate(self._record.members, torch.zeros(n, 0), seed, noise)

    def generate(self, n: int, *, noise: bool | None = None, seed: int | None = None) -> Any:
        """`n` new rows or images, in the form of the training data.

        With `noise=False` each is the expected row for its latent. That is the default for grey
        and colour images, where the likelihood's noise is only speckle.
        """
        require("n", n, is_positive(n, whole=True), "a positive whole number")
        return self.schema.outcomes.decode(self._generate(n, noise, seed), sample=True)

    def _encode(self, y: Tensor) -> Tensor:
        if not len(y):
            raise DataError("The data has no rows to encode.")
        chunks = y.to(self.model.priors.scale.device).split(_CHUNK)
        with isolated(0), torch.no_grad():
            return torch.cat([self.model.encode(own[:, :0], own).mean for own in chunks]).cpu()

    def encode(self, data: Any) -> np.ndarray:
        """Each row's latent mean: (rows, latent)."""
        return self._encode(encode(self.schema, None, data)[1]).numpy()

    def _decode(self, z: Tensor, seed: int | None = 0) -> Tensor:
        posterior = Posterior(self._record.members[:1], None, seed, samples=1)
        with torch.no_grad():
            chunks = (z[rows] for rows in posterior.chunks(len(z)))
            return torch.cat(
                [posterior.mixture(c[:, :0], noise=c[:, None]).typical() for c in chunks]
            )

    def decode(self, z: Any, *, seed: int | None = 0) -> Any:
        """The expected row or image for each latent, with the likeliest class for a category."""
        points = torch.tensor(np.atleast_2d(native(z)).astype(np.float32))
        size = self.model.latent
        if points.shape[1:] != (size,) or not len(points) or not points.isfinite().all():
            raise DataError(
                f"z must be finite and of shape (rows, {size}), not {tuple(points.shape)}."
            )
        return self.schema.outcomes.decode(self._decode(points, seed))

    def interpolate(self, a: Any, b: Any, n: int = 10) -> Any:
        """`n` expected rows or images along the straight latent path from row `a` to row `b`."""
        require("n", n, is_positive(n, whole=True) and n > 1, "a whole number from 2 up")
        start, end = self.encode(a), self.encode(b)
        if len(start) != 1 or len(end) != 1:
            raise DataError(f"a and b must be one row each, not {len(start)} and {len(end)} rows.")
        return self.decode(np.linspace(start[0], end[0], n))

    def log_prob(
        self, data: Any, *, samples: int = 128, draws: int | None = None, seed: int | None = 0
    ) -> np.ndarray:
        """Each row's log density, from `samples` importance samples of its latent per draw."""
        require("samples", samples, is_positive(samples, whole=True), "a positive whole number")
        x, y = encode(self.schema, None, data)
        members = self._record.members
        draws = draws or len(members) * (1 if members[0].is_point else 8)
        scores = self._posterior(draws, seed, samples=samples).log_prob(x, y).cpu().numpy()
        return scores + log_jacobian(self.model.layout, y)

    def evaluate(self, data: Any, y: Any = None, **options: Any) -> dict[str, float]:
        """`log_likelihood`, the mean of `log_prob`, which takes the same options."""
        _, rows = self.schema.split(data, y)
        return {"log_likelihood": float(self.log_prob(rows, **options).mean())}

    def plot(self, data: Any = None, y: Any = None) -> "Figure":
        """Generated rows, beside `data` or the training rows and their latents if there are any."""
        codec, rows, z = self.schema.outcomes, None, None
        if data is not None or self._record.data is not None:
            rows = spread_out(*self._rows(data, y))[1]
            z = self._encode(rows)
        latents = None if z is None else z.numpy()
        if not isinstance(codec, Images):
            tables = (self.generate(1000, seed=0), None if rows is None else codec.decode(rows))
            samples, real = (None if t is None else pd.DataFrame(t) for t in tables)
            assert samples is not None
            return plots.latent_table(samples, real, latents)

        def pictures(values: Tensor) -> np.ndarray:
            return values.cpu().reshape(-1, *codec.shape).nan_to_num().clamp(0, 1).numpy()

        generated = pictures(self._generate(64, False, 0))
        if rows is None or z is None:
            return plots.latent_images(generated, None, None, None)
        originals, copies = pictures(rows[:16]), pictures(self._decode(z[:16]))
        return plots.latent_images(generated, originals, copies, latents)
