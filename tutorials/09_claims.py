# %% [markdown]
# # From exposure to effects
#
# An insurer's table has a row for each policy: how long it was in force, who sold it, and how many
# claims it had. What drives the claims, and how sure can we be?

# %%
import os

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd

import zoo

STEPS = 30 if os.environ.get("ZOO_TINY") else None


def age_risk(age):
    return np.exp(1.1 * np.exp(-(age - 18) / 7) + 0.012 * np.clip(age - 60, 0, None) ** 1.3)


# Simulated, so that the truth is known. Put your own table and its columns' names here.
rng, n = np.random.default_rng(0), 600 if STEPS else 8000
POLICIES = pd.DataFrame({"age": rng.integers(18, 85, n), "power": rng.normal(100, 25, n).round()})
POLICIES["area"] = rng.choice(["city", "town", "country"], n)
POLICIES["colour"] = rng.choice(["red", "blue", "grey"], n)
POLICIES["broker"], POLICIES["years"] = rng.integers(40, size=n), rng.uniform(0.1, 4, n)
log_rate = 0.008 * (POLICIES.power - 100) + 0.4 * (POLICIES.area == "city") - 1.4
log_rate += rng.normal(0, 0.25, 40)[POLICIES.broker]
POLICIES["claims"] = rng.poisson(POLICIES.years * np.exp(log_rate) * age_risk(POLICIES.age))
ROLES, COLUMN = {"target": "claims", "exposure": "years", "group": "broker"}, "age"
TRUTH = np.exp(log_rate).mean() * age_risk(pd.Series(range(18, 85), range(18, 85)))  # or None

# %% [markdown]
# ## Coefficients
#
# A policy that ran twice as long expects twice the claims: that is `exposure`. A broker's policies
# are alike, so `group` gives each broker an effect, pulled towards zero where it has few policies.
# With no hidden layer this is a Poisson regression, and its coefficients are log rate ratios.

# %%
cut = len(POLICIES) * 3 // 4
train, test = POLICIES[:cut], POLICIES[cut:]
line = zoo.fit(zoo.BNN(hidden=(), likelihood="poisson"), "auto", train, **ROLES, steps=STEPS)
print(line.summary().head(9).round(3))

# %% [markdown]
# ## Curves
#
# The line finds little in `age`, but it can only find a slope. The default network is free to bend.
# Rows that neither has seen say which is better, and what each column is worth.

# %%
fit = zoo.fit(zoo.BNN(), "auto", train, **ROLES, steps=STEPS)
print(fit.diagnose())
print(pd.DataFrame({"line": line.evaluate(test), "network": fit.evaluate(test)}))
print(fit.importance(test).round(3))

# %% [markdown]
# An effect sets one column to each of its values, and averages the prediction over the policies.
# With a year's exposure for all, it is the claims expected in a year.

# %%
one_year = test.assign(**{ROLES["exposure"]: 1.0})
figure, ax = plt.subplots(figsize=(6, 3.6), layout="constrained")
for name, own in (("line", line), ("network", fit)):
    curve = own.effect(COLUMN, one_year)
    ax.fill_between(curve[COLUMN], curve["low"], curve["high"], alpha=0.25)
    ax.plot(curve[COLUMN], curve["mean"], label=name)
if TRUTH is not None:
    ax.plot(TRUTH, "k--", label="truth")
ax.set(xlabel=COLUMN, ylabel=f"{ROLES['target']} for a unit of exposure")
ax.legend(frameon=False)
figure.savefig("09_age.png")

# %% [markdown]
# An effect describes the predictions. It is a cause only if nothing that is left out of the table
# drives both the column and the outcome.
#
# ## A price, and next month's policies
#
# A broker that the fit has never met gets the spread of all the brokers' effects. `update` then
# learns new rows from where the fit stands, and returns a new fit.

# %%
quote = one_year.iloc[[0, 0]].drop(columns=ROLES["target"])
quote[ROLES["group"]] = [train[ROLES["group"]].iloc[0], "a new one"]
prediction = fit.predict(quote)
print(prediction.to_frame().assign(any_claim=1 - prediction.cdf(0)))
fit.update(test).report("09_claims.html")
