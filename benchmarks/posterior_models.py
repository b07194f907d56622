"""Eight models from posteriordb (Magnusson et al. 2025), as a Pyro user would write them."""

import pyro
import pyro.distributions as dist
import torch
from pyro.distributions import constraints
from torch import Tensor


class Flat(dist.ImproperUniform):
    """Stock Pyro's NUTS starts only where it can draw from every prior."""

    def sample(self, sample_shape: tuple[int, ...] = ()) -> Tensor:
        return torch.distributions.biject_to(self.support)(torch.randn(self.shape(sample_shape)))


def flat(support: constraints.Constraint, *shape: int) -> dist.Distribution:
    return Flat(support, (), shape)


def eight_schools(J: int, sigma: Tensor, y: Tensor) -> None:
    mu = pyro.sample("mu", dist.Normal(0.0, 5.0))
    tau = pyro.sample("tau", dist.HalfCauchy(5.0))
    with pyro.plate("school", J):
        theta = pyro.deterministic("theta", mu + tau * pyro.sample("z", dist.Normal(0.0, 1.0)), 0)
        pyro.sample("y", dist.Normal(theta, sigma), obs=y)


def kidiq(N: int, mom_iq: Tensor, kid_score: Tensor) -> None:
    beta = pyro.sample("beta", flat(constraints.real_vector, 2))
    sigma = pyro.sample("sigma", dist.HalfCauchy(2.5))
    with pyro.plate("child", N):
        pyro.sample("kid_score", dist.Normal(beta[0] + beta[1] * mom_iq, sigma), obs=kid_score)


def sblrc(N: int, D: int, X: Tensor, y: Tensor) -> None:
    beta = pyro.sample("beta", dist.Normal(0.0, 10.0).expand([D]).to_event(1))
    sigma = pyro.sample("sigma", dist.HalfNormal(10.0))
    with pyro.plate("row", N):
        pyro.sample("y", dist.Normal(X @ beta, sigma), obs=y)


def ark(K: int, T: int, y: Tensor) -> None:
    alpha = pyro.sample("alpha", dist.Normal(0.0, 10.0))
    beta = pyro.sample("beta", dist.Normal(0.0, 10.0).expand([K]).to_event(1))
    sigma = pyro.sample("sigma", dist.HalfCauchy(2.5))
    lags = torch.stack([y[K - k : T - k] for k in range(1, K + 1)], 1)
    with pyro.plate("time", T - K):
        pyro.sample("y", dist.Normal(alpha + lags @ beta, sigma), obs=y[K:])


def garch(T: int, sigma1: float, y: Tensor) -> None:
    mu = pyro.sample("mu", flat(constraints.real))
    alpha0 = pyro.sample("alpha0", flat(constraints.positive))
    alpha1 = pyro.sample("alpha1", dist.Beta(1.0, 2.0))
    beta1 = pyro.sample("beta1", dist.Uniform(0.0, 1 - alpha1))
    shocks = alpha0 + alpha1 * (y - mu) ** 2
    variances = [torch.tensor(sigma1**2)]
    for t in range(1, T):
        variances.append(shocks[t - 1] + beta1 * variances[-1])
    with pyro.plate("time", T):
        pyro.sample("y", dist.Normal(mu, torch.stack(variances).sqrt()), obs=y)


def gp_poisson(N: int, x: Tensor, k: Tensor) -> None:
    rho = pyro.sample("rho", dist.Gamma(25.0, 4.0))
    alpha = pyro.sample("alpha", dist.HalfNormal(2.0))
    z = pyro.sample("z", dist.Normal(0.0, 1.0).expand([N]).to_event(1))
    kernel = alpha**2 * torch.exp(-((x[:, None] - x) ** 2) / (2 * rho**2))
    f = pyro.deterministic("f", torch.linalg.cholesky(kernel + 1e-10 * torch.eye(N)) @ z)
    with pyro.plate("row", N):
        pyro.sample("k", dist.Poisson(f.exp()), obs=k)


def mixture(N: int, y: Tensor) -> None:
    mu = pyro.sample("mu", flat(constraints.ordered_vector, 2))
    pyro.factor("mu_prior", dist.Normal(0.0, 2.0).log_prob(mu).sum())
    sigma = pyro.sample("sigma", dist.HalfNormal(2.0).expand([2]).to_event(1))
    theta = pyro.sample("theta", dist.Beta(5.0, 5.0))
    with pyro.plate("row", N):
        upper = pyro.sample("upper", dist.Bernoulli(1 - theta), infer={"enumerate": "parallel"})
        pyro.sample("y", dist.Normal(mu[upper.long()], sigma[upper.long()]), obs=y)


def hmm(N: int, K: int, y: Tensor) -> None:
    theta1 = pyro.sample("theta1", dist.Dirichlet(torch.ones(K)))
    theta2 = pyro.sample("theta2", dist.Dirichlet(torch.ones(K)))
    mu = pyro.sample("mu", flat(constraints.positive_ordered_vector, K))
    pyro.factor("mu_prior", dist.Normal(torch.tensor([3.0, 10.0]), 1.0).log_prob(mu).sum())
    transition, emission = torch.stack([theta1, theta2]).log(), dist.Normal(mu, 1.0)
    scores = emission.log_prob(y[:, None])
    forward = scores[0] - torch.tensor(float(K)).log()
    for t in range(1, N):
        forward = (forward[:, None] + transition).logsumexp(0) + scores[t]
    pyro.factor("y", forward.logsumexp(0))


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
