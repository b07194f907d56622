# %% [markdown]
# # Acting on uncertainty
#
# Three uses for a model that knows what it does not know: choosing what to label, declining to
# answer, and exploring. Each refits many times, so the fits are short and untuned.

# %%
import os

import matplotlib.pyplot as plt
import numpy as np

import zoo

MODEL = zoo.BNN(hidden=(64,))
GUIDE = "dropout"
IMAGES, LABELS = zoo.datasets.digits()
TINY = bool(os.environ.get("ZOO_TINY"))
ROUNDS = 2 if TINY else 8
SHORT = {"steps": 10 if TINY else 300, "members": 1, "validation": 0, "progress": False}

# %% [markdown]
# ## Active learning
#
# Labels are costly, so choose which to ask for. `most_informative` ranks rows by the mutual
# information between a label and the weights, but the top rows are often alike, and a batch of them
# teaches one thing many times. With `diverse=True`, each row is the one that tells most about the
# whole pool, given those already in the batch.
# With so few rows the full prior would flatten the network, so its weight is lowered.

# %%
rng = np.random.default_rng(0)
pool, test = np.split(rng.permutation(len(IMAGES)), [len(IMAGES) * 2 // 3])
one_of_each = pool[np.unique(LABELS[pool], return_index=True)[1]]
figure, ax = plt.subplots(layout="constrained")
for strategy in ["at random", "by mutual information", "diverse"]:
    known, curve = list(one_of_each), {}
    for _ in range(ROUNDS):
        fit = zoo.fit(MODEL, GUIDE, IMAGES[known], LABELS[known], kl_weight=0.01, **SHORT)
        curve[len(known)] = fit.evaluate(IMAGES[test], LABELS[test])["accuracy"]
        rest = rng.permutation(np.setdiff1d(pool, known))
        if strategy != "at random":
            candidates = fit.predict(IMAGES[rest])
            rest = rest[candidates.most_informative(15, diverse=strategy == "diverse")]
        known.extend(rest[:15])
    ax.plot(list(curve), list(curve.values()), "o-", label=strategy)
ax.set(xlabel="labels", ylabel="accuracy")
ax.legend()
figure.savefig("07_labels.png")

# %% [markdown]
# ## Abstaining
#
# Answer the surest cases and pass the rest to a person. Most of the errors are among the doubtful.

# %%
prediction = fit.predict(IMAGES[test])
wrong = (prediction.labels != LABELS[test])[np.argsort(prediction.entropy)]
for share in [1.0, 0.9, 0.7, 0.5]:
    print(f"answering {share:.0%}: {wrong[: int(share * len(wrong))].mean():.1%} wrong")
print(fit.diagnose(IMAGES[test], LABELS[test]))

# %% [markdown]
# ## Thompson sampling
#
# Find the best dose by trying doses. For each trial, draw one function from the posterior and take
# its best dose. Doses that might be best get tried, and those known to be poor do not. A greedy
# rule, which takes the best of the mean, has no reason to leave the first hill that it finds.


# %%
def response(dose):
    return np.exp(-((dose - 2) ** 2)) + 2 * np.exp(-((dose - 8) ** 2))


doses = np.linspace(0, 10, 101)
gp = zoo.DeepGP(layers=1, inducing=doses[::5], lengthscale=1, variance=1, noise=0.1)
figure, axes = plt.subplots(1, 2, figsize=(10, 3.5), sharey=True, layout="constrained")
for ax, rule in zip(axes, ["greedy", "Thompson"], strict=True):
    tried = np.array([1.0, 2.5, 4.0])
    seen = response(tried) + rng.normal(0, 0.1, 3)
    for turn in range(ROUNDS):
        fit = zoo.fit(gp, "auto", tried, seen, lr=0.05, **SHORT)
        belief = fit.predict(doses, seed=turn)
        curves = belief.functions[:4] if rule == "Thompson" else np.tile(belief.mean, (4, 1))
        chosen = doses[curves.argmax(axis=1)]
        tried = np.append(tried, chosen)
        seen = np.append(seen, response(chosen) + rng.normal(0, 0.1, 4))
    ax.plot(doses, response(doses), "k", linewidth=0.8)
    ax.scatter(tried, seen, c=np.arange(len(tried)), s=18)
    ax.set(title=f"{rule}: mean response {seen.mean():.2f}", xlabel="dose (later trials lighter)")
figure.savefig("07_bandit.png")
