# %% [markdown]
# # Bring your own
#
# The zoo also takes your parts: a whole Pyro model, an ordinary PyTorch module, or a new guide.
# Most of this tutorial takes a hierarchical model from its first fit to an answer you can trust.

# %%
import os
import warnings

import numpy as np
import pandas as pd
import pyro
import pyro.distributions as dist
import torch
from pyro.infer.autoguide import AutoContinuous
from torch import nn

import zoo

warnings.simplefilter("default", zoo.Notice)  # two fits below earn one
STEPS = 30 if os.environ.get("ZOO_TINY") else None

# A simulated trial. Put your own table here, and name its columns in the models below.
rng = np.random.default_rng(1)
at = np.concatenate([np.arange(10), rng.choice(10, 50, p=np.arange(1, 11) / 55)])
TRIAL = pd.DataFrame({"clinic": np.array(list("ABCDEFGHIJ"))[at], "dose": rng.uniform(0, 400, 60)})
TRIAL["response"] = rng.normal(50, 1.5, 10)[at] + 0.03 * TRIAL["dose"] + rng.normal(0, 5, 60)

# %% [markdown]
# ## A Pyro model
#
# Each clinic has a baseline of its own, and the baselines come from one distribution. The table's
# columns reach the model by name, in their own units, with the clinics' names as codes from 0.


# %%
def centred(dose, clinic, response=None):
    typical = pyro.sample("typical", dist.Normal(50.0, 20.0))
    spread = pyro.sample("spread", dist.HalfNormal(10.0))
    slope = pyro.sample("slope", dist.Normal(0.0, 1.0))
    noise = pyro.sample("noise", dist.HalfNormal(10.0))
    with pyro.plate("clinics", int(clinic.max()) + 1):
        baseline = pyro.sample("baseline", dist.Normal(typical, spread))
    with pyro.plate("patients", len(dose)):
        pyro.sample("response", dist.Normal(baseline[clinic] + slope * dose, noise), obs=response)


first = zoo.fit(centred, "mean-field", TRIAL, target="response", steps=STEPS)
print(first.summary().head(4))
print(first.diagnose())

# %% [markdown]
# The summary looks fine, and the diagnosis says that it is too sure. A sampler makes no assumption
# about the posterior's shape, so try one.

# %%
second = zoo.fit(centred, "nuts", TRIAL, target="response", steps=STEPS)
print(second.diagnose())

# %% [markdown]
# It struggles too. Where `spread` is small the baselines are squeezed together, and no one step
# size suits both that funnel and the rest. The cure that it names is to sample each clinic's
# offset in units of the spread. It is the same model.


# %%
def non_centred(dose, clinic, response=None):
    typical = pyro.sample("typical", dist.Normal(50.0, 20.0))
    spread = pyro.sample("spread", dist.HalfNormal(10.0))
    slope = pyro.sample("slope", dist.Normal(0.0, 1.0))
    noise = pyro.sample("noise", dist.HalfNormal(10.0))
    with pyro.plate("clinics", int(clinic.max()) + 1):
        offset = pyro.sample("offset", dist.Normal(0.0, 1.0))
        baseline = pyro.deterministic("baseline", typical + spread * offset)
    with pyro.plate("patients", len(dose)):
        pyro.sample("response", dist.Normal(baseline[clinic] + slope * dose, noise), obs=response)


fit = zoo.fit(non_centred, "auto", TRIAL, target="response", steps=STEPS)
print(fit.settings["tried"], fit.diagnose(), sep="\n")

# %% [markdown]
# `"auto"` tries guides from the cheapest up, until one passes. Here is its spread of each
# parameter beside the sampler's, and beside that of the first fit.

# %%
sampled = zoo.fit(non_centred, "nuts", TRIAL, target="response", steps=STEPS)
print(sampled.diagnose())
fits = {"first": first, "auto": fit, "nuts": sampled}
print(pd.DataFrame({name: own.summary()["sd"].head(4) for name, own in fits.items()}))

# %% [markdown]
# Now use it. A clinic that the trial never saw draws its baseline from the fitted distribution,
# so its interval is wider.

# %%
clinics = {"known": TRIAL["clinic"].mode()[0], "new": "a new clinic"}
new = pd.DataFrame({"dose": TRIAL["dose"].median(), "clinic": clinics})
print(fit.predict(new).to_frame())
fit.plot().savefig("08_trial.png")
fit.report("08_trial.html")
fit.save("trial.fit")
print(zoo.load("trial.fit", model=non_centred).summary().filter(like="baseline", axis=0))
print(fit.to_arviz().posterior["baseline"].mean(["chain", "draw"]).to_series().idxmax(), "is best")

# %% [markdown]
# A passing diagnosis says that the draws are this model's posterior. Whether it is a good model is
# for held-out rows to say. Do the clinics matter at all?


# %%
def one_line(dose, response=None):
    typical = pyro.sample("typical", dist.Normal(50.0, 20.0))
    slope = pyro.sample("slope", dist.Normal(0.0, 1.0))
    noise = pyro.sample("noise", dist.HalfNormal(10.0))
    with pyro.plate("patients", len(dose)):
        pyro.sample("response", dist.Normal(typical + slope * dose, noise), obs=response)


models = {"clinics": (non_centred, "auto"), "one line": (one_line, "auto")}
ranking = zoo.compare(models, TRIAL, target="response", steps=STEPS, folds=2 if STEPS else 5)
print(ranking[["log_likelihood", "difference", "difference_se", "ok", "error"]])

# %% [markdown]
# ## A module
#
# Its parameters get priors, in a copy. It must return logits, with no final softmax. A saved fit
# holds no code, so the module is passed again to load it.

# %%
NETWORK = nn.Sequential(
    nn.Conv2d(1, 8, 3, padding=1), nn.ReLU(), nn.Flatten(), nn.Linear(8 * 8 * 8, 10)
)
IMAGES, LABELS = zoo.datasets.digits()
GUIDE, STEPS = "mean-field", STEPS or 1500

fit = zoo.fit(zoo.BNN(network=NETWORK), GUIDE, IMAGES[:1400, None], LABELS[:1400], steps=STEPS)
print(fit.diagnose())
fit.save("digits.zoo")
print(zoo.load("digits.zoo", network=NETWORK).evaluate(IMAGES[1400:, None], LABELS[1400:]))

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
