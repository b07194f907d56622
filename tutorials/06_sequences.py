# %% [markdown]
# # Sequences under control
#
# A recurrent GP learns how controls move a system's hidden state. It then runs free, on the
# controls alone, and carries its uncertainty forward in time. The system here is a simulated
# spring, pushed by a motor that saturates. For your own, give a table with a row for each step.

# %%
import os

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd

import zoo


def spring(steps, seed):
    rng = np.random.default_rng(seed)
    voltage = rng.uniform(-2, 2, steps // 15 + 1).repeat(15)[:steps]
    position, speed = np.zeros(steps), 0.0
    for t in range(1, steps):
        speed += 0.15 * (np.tanh(voltage[t - 1]) - position[t - 1]) - 0.2 * speed
        position[t] = position[t - 1] + speed
    return pd.DataFrame({"voltage": voltage, "position": position + rng.normal(0, 0.05, steps)})


MODEL = zoo.RecurrentGP(layers=1, lags=5, horizon=20)
GUIDE = "auto"
TRAIN, TEST = [spring(300, 0), spring(200, 1)], spring(160, 2)
TARGET, CONTROL, LEVEL = "position", "voltage", 1.3
STEPS = 5 if os.environ.get("ZOO_TINY") else 1000

# %% [markdown]
# ## Train on two recordings

# %%
fit = zoo.fit(MODEL, GUIDE, TRAIN, target=TARGET, steps=STEPS)
print(fit.diagnose(TEST))
print(fit.evaluate(TEST))

# %% [markdown]
# ## Simulate, then ask "what if?"
#
# `history` sets the starting state. After that the model sees no outcome. The second plan goes to
# a voltage that training never reached, where the band widens: the motor may saturate, as this one
# does near a position of 1, or it may push on.

# %%
history, future = TEST[:10], TEST[10:]
recorded = future.drop(columns=TARGET)
low, high = TEST[CONTROL].min(), TEST[CONTROL].max()
thirds = np.arange(len(future)) * 3 // len(future)
staircase = low + (high - low) * np.array([0.5, 0.75, 1.5])[thirds]
plans = {
    "a new recording": recorded,
    "beyond the training range": recorded.assign(**{CONTROL: staircase}),
}
figure, axes = plt.subplots(2, figsize=(9, 6), sharex=True, layout="constrained")
steps = np.arange(len(future))
for ax, (title, plan) in zip(axes, plans.items(), strict=True):
    run = fit.simulate(plan, history=history)
    ax.fill_between(steps, *run.interval(0.9), alpha=0.3, label="90% interval")
    ax.plot(steps, run.mean, label=f"simulated {TARGET}")
    ax.step(steps, plan[CONTROL], color="grey", linewidth=0.8, label=CONTROL)
    ax.set(title=title)
axes[0].plot(steps, future[TARGET], "k.", markersize=3, label="measured")
axes[0].legend(ncols=4, fontsize=8)
axes[1].set(xlabel="step")
figure.savefig("06_spring.png")

# %% [markdown]
# ## Questions about a whole run
#
# Each sample is one whole future, so any question about the path is a count over samples.

# %%
futures = fit.simulate(recorded, history=history).sample(500, seed=0)
print(f"chance of passing {LEVEL} at some step:", (futures.max(axis=1) > LEVEL).mean())
print(f"the highest measured {TARGET}:", future[TARGET].max().round(2))
