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
    side: int
    p: float
    steps: int
    batch_size: int
    lr: float
    draws: int


SIZES = {
    "small": Size(1 / 6, 16, 0.1, 800, 64, 3e-3, 16),
    "full": Size(1, 32, 0.5, 80_000, 128, 5e-4, 100),
}


@cache
def images(source: Path) -> tuple[LabelledImages, LabelledImages]:
    """From a folder or an archive of train/ and test/, each with a folder for each class."""
    with tempfile.TemporaryDirectory() as scratch:
        if not source.is_dir():
            with tarfile.open(source) as archive:
                archive.extractall(source := Path(scratch), filter="data")
        return zoo.read(source / "train"), zoo.read(source / "test")


class NetworkInNetwork(nn.Module):
    """Three convolutions, each followed by two 1×1 layers, and a global average (Lin et al. 2014).

    If `supervised`, each of the three also feeds a classifier of its own (Lee et al. 2015), whose
    logits follow the network's. Those classifiers read a 4×4 average, and have a softmax loss.
    """

    def __init__(self, size: Size, supervised: bool) -> None:
        super().__init__()
        wide, middle, narrow = (round(size.width * count) for count in (192, 160, 96))
        blocks = (3, 5, middle, narrow), (narrow, 5, wide, wide), (wide, 3, wide, 10)
        self.side = size.side
        self.convolutions = nn.ModuleList(
            nn.Conv2d(inputs, wide, kernel, padding=kernel // 2) for inputs, kernel, *_ in blocks
        )
        self.perceptrons = nn.ModuleList(
            nn.Sequential(nn.Conv2d(wide, hidden, 1), nn.ReLU(), nn.Conv2d(hidden, outputs, 1))
            for *_, hidden, outputs in blocks
        )
        self.companions = nn.ModuleList(nn.Linear(16 * wide, 10) for _ in range(3 * supervised))
        for layer in self.modules():
            if isinstance(layer, nn.Conv2d):
                nn.init.kaiming_normal_(layer.weight)

    def forward(self, x: Tensor) -> Tensor:
        x = F.adaptive_avg_pool2d(x, self.side)
        x = (x - x.mean((1, 2, 3), True)) / (x.std((1, 2, 3), keepdim=True) + 0.01)
        x, others = x.contiguous(memory_format=torch.channels_last), []
        for at, convolution in enumerate(self.convolutions):
            x = convolution(F.max_pool2d(x, 3, 2, 1).relu() if at else x).relu()
            if self.companions:
                others.append(self.companions[at](F.adaptive_avg_pool2d(x, 4).flatten(1)))
            x = self.perceptrons[at](x)
        return torch.cat([x.mean((2, 3)), *others], 1)


def default(options: argparse.Namespace, task: str, seed: int) -> dict[str, Any]:
    train, test = images(options.images)
    began = time.process_time()
    fit = zoo.fit(zoo.BNN(), "auto", train, seed=seed, device=options.device, progress=False)
    result = {"seconds": time.process_time() - began, "steps": fit.settings["steps"]}
    result |= {name: fit.settings[name] for name in ("flip", "shift")}
    result["diagnosed_ok"] = fit.diagnose().ok
    for weights in ("draws", "mean"):
        scores = fit.evaluate(test, weights=weights)
        result[f"error_{weights}"] = 100 - 100 * scores["accuracy"]
        result |= {f"{name}_{weights}": scores[name] for name in ("log_likelihood", "ece")}
    return result


def published(options: argparse.Namespace, task: str, seed: int) -> dict[str, Any]:
    """Dropout stays where the papers put it, after each pooling. Nothing is tuned or augmented."""
    (train, test), size = images(options.images), SIZES[options.size]
    torch.manual_seed(seed)
    network = NetworkInNetwork(size, supervised=task == "dsn")
    dropped = ("convolutions.1.weight", "convolutions.2.weight")
    sites = {name: 1 if name in dropped else None for name, _ in network.named_parameters()}
    began = time.process_time()
    fit = zoo.fit(
        zoo.BNN(network=network, prior_scale=20, augment=False),
        partial(guides.BernoulliDropout, p=size.p, sites=sites),
        train.images,
        np.stack([train.labels] * (1 + len(network.companions)), 1),
        steps=size.steps,
        batch_size=size.batch_size,
        lr=size.lr,
        validation=0,
        seed=seed,
        device=options.device,
        progress=False,
    )
    result = {"seconds": time.process_time() - began}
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


TASKS = {"default": (default, 1), "nin": (published, 3), "dsn": (published, 3)}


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
    given.add_argument("--size", choices=SIZES, default="small")
    options = settled(given)
    ledger = Ledger(options.out / f"{options.images.name.split('.')[0]}-{options.size}.jsonl")
    for task in options.tasks:
        job, seeds = TASKS[task]
        for seed in range(seeds):
            ledger.once(partial(job, options), task=task, seed=seed)
    ledger.report("task")


if __name__ == "__main__":
    main()
