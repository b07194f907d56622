"""A Bayesian head on a pretrained ResNet-18, and the memory that a `Dataset` takes."""

import argparse
import multiprocessing
import time
from functools import partial
from statistics import median
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from scipy.special import entr
from sklearn.linear_model import LogisticRegressionCV
from sklearn.metrics import roc_auc_score
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, Subset, TensorDataset

import zoo
from benchmarks.cifar import arguments, images, settled
from benchmarks.harness import Ledger, resident

STRENGTHS = (0.003, 0.01, 0.03, 0.1)
KNOWN = 8
"""The other classes, the last in the alphabet, are left out of training."""
MEAN, STD = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]


class Enlarged(Dataset[tuple[Tensor, int]]):
    def __init__(self, source: Any, side: int) -> None:
        self.pixels, self.side = torch.as_tensor(source.images).permute(0, 3, 1, 2), side
        self.codes = np.unique(source.labels, return_inverse=True)[1]

    def __len__(self) -> int:
        return len(self.codes)

    def __getitem__(self, at: int) -> tuple[Tensor, int]:
        image = F.interpolate(self.pixels[at][None] / 255, self.side, mode="bilinear")[0]
        return (image - MEAN) / STD, int(self.codes[at])


def split(options: argparse.Namespace) -> tuple[Subset[Any], Enlarged]:
    train, test = (Enlarged(own, options.side) for own in images(options.images))
    return Subset(train, np.flatnonzero(train.codes < KNOWN).tolist()), test


def resnet(classes: int) -> nn.Module:
    import timm  # The memory is measured without it.

    return timm.create_model("resnet18.a1_in1k", pretrained=True, num_classes=classes).eval()


@torch.no_grad()
def forward(network: nn.Module, data: Dataset[Any]) -> tuple[Tensor, Tensor]:
    outputs, codes = zip(*((network(x), y) for x, y in DataLoader(data, 64)), strict=True)
    return torch.cat(outputs), torch.cat(codes)


def scores(probs: np.ndarray, codes: np.ndarray) -> dict[str, float]:
    known = codes < KNOWN
    return {
        "error": 100 * float((probs.argmax(1) != codes)[known].mean()),
        "log_likelihood": float(np.log(probs[known, codes[known]]).mean()),
        "auroc": float(roc_auc_score(~known, entr(probs).sum(1))),
    }


def peer_probs(x: Tensor, y: Tensor, new: Tensor) -> dict[str, np.ndarray]:
    """A cross-validated logistic head, and laplace-torch around it with its usual predictive."""
    from laplace import Laplace

    options = {"Cs": STRENGTHS, "cv": 3, "scoring": "neg_log_loss", "max_iter": 1000}
    logistic = LogisticRegressionCV(**options).fit(x.numpy(), y.numpy())
    found, head = {"logistic": logistic.predict_proba(new.numpy())}, nn.Linear(x.shape[1], KNOWN)
    weights = {"weight": logistic.coef_, "bias": logistic.intercept_}
    head.load_state_dict({name: torch.as_tensor(own) for name, own in weights.items()})
    laplace = Laplace(nn.Sequential(nn.Identity(), head), "classification", "last_layer", "kron")
    laplace.fit(DataLoader(TensorDataset(x, y), 256))
    laplace.optimize_prior_precision("glm", "marglik")
    return found | {"laplace": torch.cat([laplace(own) for own in new.split(256)]).numpy()}


def peers(options: argparse.Namespace, task: str, seed: int) -> dict[str, Any]:
    (x, y), (new, codes) = (forward(resnet(0), own) for own in split(options))
    return {
        f"{peer}_{name}": value
        for peer, probs in peer_probs(x, y, new).items()
        for name, value in scores(probs, codes.numpy()).items()
    }


def _seconds(work: Any) -> float:
    began = time.process_time()
    work()
    return time.process_time() - began


def head(options: argparse.Namespace, task: str, seed: int) -> dict[str, Any]:
    torch.manual_seed(seed)
    (train, test), network, began = split(options), resnet(KNOWN), time.process_time()
    recipe = zoo.BNN(network=network, layers="fc", pretrained=True)
    fit = zoo.fit(recipe, "auto", train, seed=seed, device=options.device, progress=False)
    result = {"seconds": time.process_time() - began, "draws": fit.model.usual_draws}
    prediction, few = fit.predict(test), Subset(test, range(0, len(test), 12))
    result |= scores(prediction.probs, test.codes)
    result["auroc_information"] = roc_auc_score(test.codes >= KNOWN, prediction.mutual_information)
    sides = (lambda: fit.predict(few).to_frame()), partial(forward, network, few)
    turns = [[_seconds(work) for work in sides] for _ in range(3)]
    return result | {"time_over_forward": median(ours / plain for ours, plain in turns)}


class Noise(Dataset[tuple[Tensor, int]]):
    def __init__(self, count: int) -> None:
        self.count = count

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, at: int) -> tuple[Tensor, int]:
        return torch.rand(3, 32, 32, generator=torch.Generator().manual_seed(at)), at % 10


def _peaks(rows: int) -> dict[str, float]:
    torch.set_num_threads(1)
    data = Noise(rows)
    fit = zoo.fit(zoo.BNN(filters=(4, 4)), "auto", data, steps=40, device="cpu", progress=False)
    found = {"fit_megabytes": resident("VmHWM") / 1e6}
    fit.predict(data, draws=2).to_frame()
    fit.evaluate(data, draws=2)
    return found | {"also_asking_megabytes": resident("VmHWM") / 1e6}


def memory(options: argparse.Namespace, task: str, seed: int) -> dict[str, Any]:
    """Each size has a new process."""
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(_peaks, [int(task.removeprefix("memory-"))])


TASKS = {"peers": peers, "head": head, "memory-4000": memory, "memory-40000": memory}


def main() -> None:
    given = arguments(__doc__)
    given.add_argument("--tasks", nargs="*", choices=TASKS, default=TASKS)
    given.add_argument("--side", type=int, default=64, help="to which the images are enlarged")
    options = settled(given)
    ledger = Ledger(options.out / f"backbone-{options.side}.jsonl")
    for task in options.tasks:
        ledger.once(partial(TASKS[task], options), task=task, seed=0)
    ledger.report("task")


if __name__ == "__main__":
    main()
