"""Images: MNIST's likelihood, Frey faces with half their pixels, digits to order, few labels."""

import argparse
import time
import warnings
from functools import partial
from typing import Any

import numpy as np
from PIL import Image

import zoo
from benchmarks.harness import Ledger, parser, start, with_error
from zoo.diagnostics.sample_plots import image_grid

fit = partial(zoo.fit, progress=False)
DRAWS = 8
"""Of the decoder's weights, which share the importance samples."""


def save_grid(options: argparse.Namespace, name: str, images: np.ndarray) -> None:
    Image.fromarray(image_grid(images[:, None] / 255)).save(options.out / f"{name}.png")


def train(options: argparse.Namespace) -> None:
    """The time is by the clock, and includes compiling."""
    images = np.load(options.data / "images/mnist.npz")["x_train"]

    def job() -> dict[str, Any]:
        began = time.perf_counter()
        result = fit(zoo.VAE(likelihood="bernoulli"), "auto", images)
        seconds = time.perf_counter() - began
        result.save(options.out / "mnist.zoo")
        save_grid(options, "mnist", result.generate(100, noise=False, seed=0))
        return {"seconds": seconds, "threads": options.threads, "steps": result.settings["steps"]}

    ledger = Ledger(options.out / "mnist_training.jsonl")
    ledger.once(job)
    print(ledger.frame())


def score(options: argparse.Namespace) -> None:
    """Test digits are binarised once, and scored in blocks of 250 so that the run can resume."""
    grey = np.load(options.data / "images/mnist.npz")["x_test"]
    rng = np.random.default_rng(0)
    digits = rng.permutation(255 * (rng.random(grey.shape) < grey / 255).astype(np.uint8))
    result = zoo.load(options.out / "mnist.zoo")

    def job(block: int) -> dict[str, float]:
        rows = digits[250 * block : 250 * (block + 1)]
        scores = result.log_prob(rows, samples=options.samples // DRAWS, draws=DRAWS, seed=block)
        return {"nll": -scores.mean()}

    ledger = Ledger(options.out / "mnist.jsonl")
    for block in range(options.digits // 250):
        ledger.once(job, block=block)
    print(with_error(ledger.frame()["nll"]), "nats on", 250 * len(ledger.frame()), "digits")


def frey(options: argparse.Namespace) -> None:
    rng = np.random.default_rng(0)
    faces = rng.permutation(np.load(options.data / "images/frey_faces.npz")["x"])
    test = faces[1000:].astype(float)
    hidden = rng.permuted(np.tile(np.arange(560) < 280, (len(test), 1)), axis=1).reshape(test.shape)
    filled = fit(zoo.VAE(), "auto", faces[:1000]).impute(np.where(hidden, np.nan, test))
    save_grid(options, "frey", np.concatenate([test[:6], (test * ~hidden)[:6], filled[:6]] * 2))
    print("mean absolute error", np.abs(filled - test)[hidden].mean())
    print("of the mean face", np.abs(faces[:1000].mean(0) - test)[hidden].mean())


def conditional(options: argparse.Namespace) -> None:
    """The default VAE learns from 5,000 labelled digits, and its judge from the other 55,000."""
    mnist = np.load(options.data / "images/mnist.npz")
    images, labels, wanted = mnist["x_train"], mnist["y_train"], np.arange(1000) % 10
    few, rest = np.split(np.random.default_rng(0).permutation(len(labels)), [5000])
    result = fit(zoo.VAE(), "auto", labels[few], images[few])
    result.save(options.out / "conditional.zoo")
    drawn = result.generate(len(wanted), wanted, seed=0)
    save_grid(options, "conditional", drawn[:100])
    judge = fit(zoo.BNN(hidden=(256,)), "map", images[rest], labels[rest], steps=3000, validation=0)
    print("judge on test digits", judge.evaluate(mnist["x_test"], mnist["y_test"])["accuracy"])
    print("recognised", np.mean(judge.predict(drawn).labels == wanted))


def few_labels(options: argparse.Namespace) -> None:
    """Ten labels of each digit, with and without the other 59,900 images."""
    mnist = np.load(options.data / "images/mnist.npz")
    images, labels = mnist["x_train"], mnist["y_train"]

    def job(seed: int, unlabelled: bool) -> dict[str, float]:
        order = np.random.default_rng(seed).permutation(len(labels))
        known = np.concatenate([order[labels[order] == digit][:10] for digit in range(10)])
        rows = order if unlabelled else known
        began = time.process_time()
        given = np.where(np.isin(rows, known), labels[rows], np.nan)
        result = fit(zoo.BNN(), "auto", images[rows], given, seed=seed)
        seconds, scores = time.process_time() - began, result.evaluate(*test)
        return {"error": 1 - scores["accuracy"], "ece": scores["ece"], "seconds": seconds}

    ledger, test = Ledger(options.out / "few_labels.jsonl"), (mnist["x_test"], mnist["y_test"])
    for unlabelled in (True, False):
        for seed in range(3):
            ledger.once(job, seed=seed, unlabelled=unlabelled)
    print(ledger.frame().drop(columns="seed").groupby("unlabelled").agg(with_error))


def main() -> None:
    parts = {part.__name__: part for part in (train, score, frey, conditional, few_labels)}
    arguments = parser(__doc__)
    arguments.add_argument("part", choices=parts)
    arguments.add_argument("--digits", type=int, default=10_000)
    arguments.add_argument("--samples", type=int, default=256)
    options = start(arguments)
    warnings.filterwarnings("ignore", "The images have grey levels", zoo.Notice)
    parts[options.part](options)


if __name__ == "__main__":
    main()
