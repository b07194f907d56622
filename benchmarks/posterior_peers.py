"""The models of `posterior_models` in NumPyro, with its own idioms for loops and mixtures."""

from typing import Any

import jax
import jax.numpy as jnp
import numpyro
import numpyro.distributions as dist
from numpyro import deterministic, factor, sample
from numpyro.distributions import constraints

numpyro.enable_x64()


def flat(support: Any, *shape: int) -> Any:
    return dist.ImproperUniform(support, (), shape)


def eight_schools(J: int, sigma: Any, y: Any) -> None:
    mu, tau = sample("mu", dist.Normal(0, 5)), sample("tau", dist.HalfCauchy(5))
    theta = deterministic("theta", mu + tau * sample("z", dist.Normal().expand([J])))
    sample("y", dist.Normal(theta, sigma), obs=y)


def kidiq(N: int, mom_iq: Any, kid_score: Any) -> None:
    beta, sigma = sample("beta", flat(constraints.real, 2)), sample("sigma", dist.HalfCauchy(2.5))
    sample("kid_score", dist.Normal(beta[0] + beta[1] * mom_iq, sigma), obs=kid_score)


def sblrc(N: int, D: int, X: Any, y: Any) -> None:
    beta = sample("beta", dist.Normal(0, 10).expand([D]))
    sample("y", dist.Normal(X @ beta, sample("sigma", dist.HalfNormal(10))), obs=y)


def ark(K: int, T: int, y: Any) -> None:
    alpha, beta = (
        sample("alpha", dist.Normal(0, 10)),
        sample("beta", dist.Normal(0, 10).expand([K])),
    )
    lags = jnp.stack([y[K - k : T - k] for k in range(1, K + 1)], 1)
    sample("y", dist.Normal(alpha + lags @ beta, sample("sigma", dist.HalfCauchy(2.5))), obs=y[K:])


def garch(T: int, sigma1: float, y: Any) -> None:
    mu, alpha0 = sample("mu", flat(constraints.real)), sample("alpha0", flat(constraints.positive))
    alpha1 = sample("alpha1", dist.Beta(1, 2))
    beta1 = sample("beta1", dist.Uniform(0, 1 - alpha1))
    shocks = alpha0 + alpha1 * (y - mu) ** 2
    _, variances = jax.lax.scan(lambda last, shock: (shock + beta1 * last, last), sigma1**2, shocks)
    sample("y", dist.Normal(mu, jnp.sqrt(variances)), obs=y)


def gp_poisson(N: int, x: Any, k: Any) -> None:
    rho, alpha = sample("rho", dist.Gamma(25, 4)), sample("alpha", dist.HalfNormal(2))
    kernel = alpha**2 * jnp.exp(-((x[:, None] - x) ** 2) / (2 * rho**2)) + 1e-10 * jnp.eye(N)
    f = deterministic("f", jnp.linalg.cholesky(kernel) @ sample("z", dist.Normal().expand([N])))
    sample("k", dist.Poisson(jnp.exp(f)), obs=k)


def mixture(N: int, y: Any) -> None:
    mu = sample("mu", flat(constraints.ordered_vector, 2))
    factor("mu_prior", dist.Normal(0, 2).log_prob(mu).sum())
    sigma, theta = sample("sigma", dist.HalfNormal(2).expand([2])), sample("theta", dist.Beta(5, 5))
    weights = dist.Categorical(jnp.stack([theta, 1 - theta]))
    sample("y", dist.MixtureSameFamily(weights, dist.Normal(mu, sigma)), obs=y)


def hmm(N: int, K: int, y: Any) -> None:
    rows = [sample(name, dist.Dirichlet(jnp.ones(K))) for name in ("theta1", "theta2")]
    mu = sample("mu", flat(constraints.positive_ordered_vector, K))
    factor("mu_prior", dist.Normal(jnp.array([3.0, 10.0]), 1).log_prob(mu).sum())
    transition, scores = jnp.log(jnp.stack(rows)), dist.Normal(mu, 1).log_prob(y[:, None])

    def step(forward: Any, score: Any) -> tuple[Any, None]:
        return jax.nn.logsumexp(forward[:, None] + transition, 0) + score, None

    factor("y", jax.nn.logsumexp(jax.lax.scan(step, scores[0] - jnp.log(K), scores[1:])[0]))


MODELS = {
    "eight_schools-eight_schools_noncentered": eight_schools,
    "kidiq-kidscore_momiq": kidiq,
    "sblrc-blr": sblrc,
    "arK-arK": ark,
    "garch-garch11": garch,
    "gp_pois_regr-gp_pois_regr": gp_poisson,
    "low_dim_gauss_mix-low_dim_gauss_mix": mixture,
    "hmm_example-hmm_example": hmm,
}
