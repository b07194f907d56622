# %% [markdown]
# # Bring your own
#
# The zoo's parts also take yours: an ordinary PyTorch module, a whole Pyro model, or a new guide.

# %%
import os

import matplotlib.pyplot as plt
import numpy as np
import pyro
import pyro.distributions as dist
import torch
from pyro.infer.autoguide import AutoContinuous
from torch import nn

import guides
import zoo

NETWORK = nn.Sequential(
    nn.Conv2d(1, 8, 3, padding=1), nn.ReLU(), nn.Flatten(), nn.Linear(8 * 8 * 8, 10)
)
GUIDE = "mean-field"
IMAGES, LABELS = zoo.datasets.digits()
STEPS = 30 if os.environ.get("ZOO_TINY") else 1500

# %% [markdown]
# ## A module
#
# Its parameters get priors, in a copy. It must return logits, with no final softmax. A saved fit
# holds no code, so the module is passed again to load it.

# %%
fit = zoo.fit(zoo.BNN(network=NETWORK), GUIDE, IMAGES[:1400, None], LABELS[:1400], steps=STEPS)
print(fit.diagnose())
fit.save("digits.zoo")
print(zoo.load("digits.zoo", network=NETWORK).evaluate(IMAGES[1400:, None], LABELS[1400:]))

# %% [markdown]
# ## A Pyro model
#
# `zoo.SVI` takes the place of `pyro.infer.SVI`, and traces the whole step so that it runs with no
# Python in it. Our guides work on any model. This one pools eight noisy group means.


# %%
def pooled(observed, error):
    centre = pyro.sample("centre", dist.Normal(0.0, 10.0))
    spread = pyro.sample("spread", dist.LogNormal(1.0, 1.0))
    with pyro.plate("groups", len(observed)):
        effect = centre + spread * pyro.sample("offset", dist.Normal(0.0, 1.0))
        pyro.sample("observed", dist.Normal(effect, error), obs=observed)


pyro.set_rng_seed(0)
error = torch.linspace(1, 8, 8)
observed = 5 + 2 * torch.randn(8) + error * torch.randn(8)
guide = guides.MeanFieldNormal(pooled)
svi = zoo.SVI(pooled, guide, pyro.optim.Adam({"lr": 0.02}), pyro.infer.Trace_ELBO())
for _ in range(STEPS):
    svi.step(observed, error)

with torch.no_grad():
    draws = [guide(observed, error) for _ in range(200)]
effects = np.array([(d["centre"] + d["spread"] * d["offset"]).numpy() for d in draws])
figure, ax = plt.subplots(layout="constrained")
ax.errorbar(np.arange(8) - 0.1, observed.tolist(), error.tolist(), fmt="o", label="observed")
ax.errorbar(np.arange(8) + 0.1, effects.mean(0), effects.std(0), fmt="o", label="pooled")
ax.set(xlabel="group", title="The noisiest groups are pulled in the most")
ax.legend()
figure.savefig("08_pooling.png")

# %% [markdown]
# ## A guide
#
# A guide is a class that takes the model. Pyro's `AutoContinuous` gathers all the weights into one
# vector, and leaves you to give its distribution. This one is a Normal with a single spread for
# every weight. It is traced and compiled like the others.


# %%
class OneSpread(AutoContinuous):
    def __init__(self, model, init_loc_fn=None):
        super().__init__(model, init_loc_fn=init_loc_fn)

    def _setup_prototype(self, *args, **kwargs):
        super()._setup_prototype(*args, **kwargs)
        self.loc = nn.Parameter(self._init_loc())
        self.log_spread = nn.Parameter(torch.tensor(-4.0))

    def get_posterior(self, *args, **kwargs):
        return dist.Normal(self.loc, self.log_spread.exp()).to_event(1)


small = zoo.BNN(hidden=(16,))
pairs = {"one spread": (small, OneSpread), GUIDE: (small, GUIDE)}
patients = zoo.datasets.diabetes()
table = zoo.compare(pairs, patients, target="progression", folds=2, members=1, steps=STEPS)
print(table[["log_likelihood", "difference_se", "coverage_90", "error"]])
