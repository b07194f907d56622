"""CIFAR-10: the default network, and dropout in Network in Network and a Deeply Supervised Net."""

import argparse
import tarfile
import tempfile
import time
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import guides
import zoo
from benchmarks.harness import Ledger, parser, start
from zoo.data import LabelledImages


class Size(NamedTuple):
    width: float
    """The share of the paper's filters."""
    passes: int
    draws: int


SIZES = {"half": Size(0.5, 15, 30), "full": Size(1, 100, 100)}
BATCH = 64


@cache
def images(source: Path) -> tuple[LabelledImages, LabelledImages]:
    """From a folder or an archive of train/ and test/, each with a folder for each class."""
    with tempfile.TemporaryDirectory() as scratch:
        if not source.is_dir():
            with tarfile.open(source) as archive:
                archive.extractall(source := Path(scratch), filter="data")
        return zoo.read(source / "train"), zoo.read(source / "test")


def normalised(inputs: int, outputs: int, kernel: int = 1) -> nn.Module:
    convolution = nn.Conv2d(inputs, outputs, kernel, padding=kernel // 2, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.ReLU())


class NetworkInNetwork(nn.Module):
    """Three convolutions, each followed by two 1×1 layers, and a global average (Lin et al. 2014).

    After each pooling, every activation has a weight of its own in `gates`. The guide drops those,
    which is the papers' dropout. Dropping a convolution's inputs would drop whole channels.

    If `supervised`, each of the three also feeds a classifier of its own (Lee et al. 2015), whose
    logits follow the network's. Those classifiers read a 4×4 average, and have a softmax loss.
    """

    def __init__(self, width: float, supervised: bool) -> None:
        super().__init__()
        wide, middle, narrow = (round(width * count) for count in (192, 160, 96))
        self.convolutions = nn.ModuleList(
            [normalised(3, wide, 5), normalised(narrow, wide, 5), normalised(wide, wide, 3)]
        )
        self.perceptrons = nn.ModuleList(
            [
                nn.Sequential(normalised(wide, middle), normalised(middle, narrow)),
                nn.Sequential(normalised(wide, wide), normalised(wide, wide)),
                nn.Sequential(normalised(wide, wide), nn.Conv2d(wide, 10, 1)),
            ]
        )
        self.gates = nn.ParameterList([torch.ones(narrow * 16 * 16), torch.ones(wide * 8 * 8)])
        self.companions = nn.ModuleList(nn.Linear(16 * wide, 10) for _ in range(3 * supervised))

    def forward(self, x: Tensor) -> Tensor:
        x, others = x.contiguous(memory_format=torch.channels_last), []
        for at, convolution in enumerate(self.convolutions):
            if at:
                x = F.max_pool2d(x, 3, 2, 1)
                x = x * self.gates[at - 1].view(*x.shape[2:], -1).permute(2, 0, 1)
            x = convolution(x)
            if self.companions:
                pooled = F.avg_pool2d(x, 8 >> at).permute(0, 2, 3, 1)  # as it lies in memory
                others.append(self.companions[at](pooled.flatten(1)))
            x = self.perceptrons[at](x)
        return torch.cat([x.mean((2, 3)), *others], 1)


def default(options: argparse.Namespace, task: str, seed: int) -> dict[str, Any]:
    train, test = images(options.images)
    began = time.process_time()
    fit = zoo.fit(zoo.BNN(), "auto", train, seed=seed, device=options.device, progress=False)
    result = {"seconds": time.process_time() - began, "steps": fit.settings["steps"]}
    result["augmentations"] = len(fit.settings["augment"])
    result["diagnosed_ok"] = fit.diagnose().ok
    for weights in ("draws", "mean"):
        scores = fit.evaluate(test, weights=weights)
        result[f"error_{weights}"] = 100 - 100 * scores["accuracy"]
        result |= {f"{name}_{weights}": scores[name] for name in ("log_likelihood", "ece")}
    return result


def published(options: argparse.Namespace, task: str, seed: int) -> dict[str, Any]:
    """Dropout stays where the papers put it, after each pooling. Nothing is tuned."""
    (train, test), size = images(options.images), SIZES[options.size]
    torch.manual_seed(seed)
    network = NetworkInNetwork(size.width, supervised=task != "nin")
    sites = {name: 0 if "gates" in name else None for name, _ in network.named_parameters()}
    began = time.perf_counter()
    fit = zoo.fit(
        zoo.BNN(network=network, prior_scale=20, augment=task == "augmented-dsn"),
        partial(guides.BernoulliDropout, p=0.5, sites=sites),
        train.images,
        np.stack([train.labels] * (1 + len(network.companions)), 1),
        steps=size.passes * len(train.labels) // BATCH,
        batch_size=BATCH,
        validation=0,
        seed=seed,
        device=options.device,
        progress=False,
    )
    result = {"seconds": time.perf_counter() - began}
    fit.save(options.out / f"{task}-{options.size}-{seed}.zoo")
    classes, codes = np.unique(test.labels, return_inverse=True)
    for weights in ("draws", "mean"):
        probs = fit.predict(test.images, draws=size.draws, weights=weights).probs
        probs = probs[0] if network.companions else probs
        assert probs.shape[1] == len(classes)
        result[f"error_{weights}"] = 100 * float((probs.argmax(1) != codes).mean())
        result[f"log_likelihood_{weights}"] = float(np.log(probs[range(len(codes)), codes]).mean())
    for name in ("error", "log_likelihood"):
        result[f"{name}_change"] = result[f"{name}_draws"] - result[f"{name}_mean"]
    return result


TASKS = {"default": default, "nin": published, "dsn": published, "augmented-dsn": published}


def arguments(description: str | None) -> argparse.ArgumentParser:
    result = parser(description)
    result.add_argument("--images", type=Path, help="train/ and test/, in place of the subset")
    result.add_argument("--device", default="auto")
    return result


def settled(given: argparse.ArgumentParser) -> argparse.Namespace:
    options = start(given)
    options.images = options.images or options.data / "images" / "cifar10_subset.tar.xz"
    return options


def main() -> None:
    given = arguments(__doc__)
    given.add_argument("--tasks", nargs="*", choices=TASKS, default=TASKS)
    given.add_argument("--size", choices=SIZES, default="half")
    given.add_argument("--seeds", nargs="*", type=int, default=[0, 1, 2])
    options = settled(given)
    ledger = Ledger(options.out / f"{options.images.name.split('.')[0]}-{options.size}.jsonl")
    for task in options.tasks:
        for seed in options.seeds:
            ledger.once(partial(TASKS[task], options), task=task, seed=seed)
    ledger.report("task")


if __name__ == "__main__":
    main()
