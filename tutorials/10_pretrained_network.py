# %% [markdown]
# # Error bars for a pretrained network
#
# You have a folder of images, with a folder in it for each class. A network that was trained on
# ImageNet already sees edges and shapes, so only its last layer has to be learned. Make that layer
# Bayesian, and each answer says how far to trust it.
#
# This needs `pip install timm`, and downloads ResNet-18 (47 MB) once.

# %%
import os
from collections import OrderedDict
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import torch
from sklearn.datasets import load_digits
from torch import nn

import zoo

TINY = bool(os.environ.get("ZOO_TINY"))
FOLDER = None  # Put your own here. Until then, handwritten digits stand in.
SIDE = 16 if TINY else 96  # Photographs do best at the 224 pixels that the network was trained on.

# %%
if FOLDER is None:
    FOLDER, digits = "10_digits", load_digits()
    for at in range(60 if TINY else 600):
        (own := Path(FOLDER, f"digit {digits.target[at]}")).mkdir(parents=True, exist_ok=True)
        plt.imsave(own / f"{at}.png", digits.images[at], cmap="gray_r")

found = zoo.read(FOLDER, size=(SIDE, SIDE))
order = np.random.default_rng(0).permutation(len(found.labels))
test, train = np.split(order, [len(order) // 4])
classes = np.unique(found.labels[train])

# %% [markdown]
# ## The network
#
# Byte images arrive as `(N, C, H, W)` between 0 and 1. A first layer puts them on the scale that
# the network was trained on, so the fit takes images just as `zoo.read` gives them.


# %%
class AsImageNet(nn.Module):
    def forward(self, x):
        mean, std = x.new_tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
        return (x - mean) / std  # A grey image becomes three channels.


torch.manual_seed(0)
if TINY:  # A quick trial downloads nothing.
    layers = {
        "conv": nn.Conv2d(3, 4, 8, 8),
        "flat": nn.Flatten(),
        "fc": nn.Linear(16, len(classes)),
    }
    resnet = nn.Sequential(OrderedDict(layers))
else:
    import timm

    resnet = timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=len(classes))
network = nn.Sequential(OrderedDict(scale=AsImageNet(), resnet=resnet))

# %% [markdown]
# ## The fit
#
# `layers` names what gets a prior, and `pretrained` freezes the rest. The frozen part sees each
# image once, however many steps and draws follow.

# %%
recipe = zoo.BNN(network=network, layers="resnet.fc", pretrained=True)
fit = zoo.fit(recipe, "auto", found.images[train], found.labels[train], steps=30 if TINY else None)
print(fit.diagnose())

images, labels = found.images[test], found.labels[test]
prediction = fit.predict(images)
print(prediction.to_frame()[["label", "entropy", "mutual_information"]].head().round(3))

# %% [markdown]
# ## Which answers to trust
#
# Hand the most doubtful images to a person, and the rest have fewer errors.

# %%
surest = np.argsort(prediction.entropy)
for share in (1.0, 0.8, 0.5):
    kept = surest[: round(share * len(surest))]
    print(f"The surest {share:.0%}: {(prediction.labels != labels)[kept].mean():.1%} wrong")

# %% [markdown]
# Each draw of the weights is a classifier that agrees with the training images. The bars show how
# far such classifiers differ on the surest image, a middling one, and the three most doubtful.

# %%
shown = surest[[0, len(surest) // 2, -3, -2, -1]]
draws = [fit.predict(images[shown], draws=1, seed=seed).probs for seed in range(4 if TINY else 40)]
low, high = np.quantile(draws, [0.05, 0.95], axis=0)

figure, axes = plt.subplots(2, len(shown), figsize=(11, 4), layout="constrained")
for column, (at, (above, below)) in enumerate(zip(shown, axes.T, strict=True)):
    above.imshow(images[at], cmap="gray")
    above.set(title=labels[at], xticks=[], yticks=[])
    top = np.argsort(prediction.probs[at])[-3:]
    below.hlines(prediction.classes[top], low[column, top], high[column, top], lw=5, alpha=0.4)
    below.plot(prediction.probs[at, top], prediction.classes[top], "o")
    below.set(xlim=(-0.05, 1.05), ylim=(-0.5, len(top) - 0.5), xlabel="probability")
figure.savefig("10_error_bars.png")

# %% [markdown]
# ## Keep it
#
# The file holds the weights, and your code holds the network's class. For a folder too large for
# memory, or with transforms of your own, give `zoo.fit` a PyTorch `Dataset` in place of the arrays.

# %%
fit.save("10_images.zoo")
print(zoo.load("10_images.zoo", network=network).evaluate(images, labels))
