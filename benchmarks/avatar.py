"""A recurrent GP on walks and runs with speed as the control, driven from one gait to the other."""

from itertools import pairwise
from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

import zoo
from benchmarks.harness import parser, start
from benchmarks.skeleton import METRES, animate, joints, read_skeleton

TRAINING = ("01", "02", "03", "04", "17", "18", "20")
HELD_OUT = {"walks": ("05", "06", "07", "08"), "runs": ("21", "22")}
RATE, LAGS = 30, 10
WALK, RUN, UNSEEN = 1.25, 3.2, 2.2


def read_captures(path: Path) -> dict[str, pd.DataFrame]:
    """Every fourth frame, with the capture's mean speed in place of its position on the ground."""
    stored, captures = np.load(path), {}
    for name in (name for name in stored if name != "channels"):
        frames = pd.DataFrame(
            stored[name][:: 120 // RATE].astype(float), columns=stored["channels"]
        )
        way = frames[["root_0", "root_2"]].to_numpy()
        speed = np.linalg.norm(way[-1] - way[0]) * METRES * RATE / (len(way) - 1)
        captures[name[3:]] = frames.drop(columns=["root_0", "root_2"]).assign(speed=speed)
    return captures


def autoregression(training: list[pd.DataFrame], ridge: float, capture: pd.DataFrame) -> np.ndarray:
    """A free run of the ridge regression of each pose on the `LAGS` before it and the speed."""
    pooled = pd.concat(training)
    centre, spread = pooled.mean().to_numpy(), pooled.std().to_numpy().clip(1e-3)

    def features(rows: np.ndarray, t: int) -> np.ndarray:
        return np.r_[rows[t - LAGS : t, :-1].ravel(), rows[t, -1], 1]

    *tables, run = ((table.to_numpy() - centre) / spread for table in (*training, capture))
    x = np.array([features(rows, t) for rows in tables for t in range(LAGS, len(rows))])
    y = np.concatenate([rows[LAGS:, :-1] for rows in tables])
    weights = np.linalg.solve(x.T @ x + ridge * np.eye(x.shape[1]), x.T @ y)
    for t in range(LAGS, len(run)):
        run[t, :-1] = features(run, t) @ weights
    return (run * spread + centre)[LAGS:, :-1]


def best_ridge(training: list[pd.DataFrame]) -> float:
    """By simulating each training capture from the others."""

    def error(ridge: float) -> float:
        runs = (
            autoregression(training[:i] + training[i + 1 :], ridge, own)
            - own.to_numpy()[LAGS:, :-1]
            for i, own in enumerate(training)
        )
        return sum(np.square(run).sum() for run in runs)

    return min(np.logspace(-1, 4, 11), key=error)


def held_out(fit: object, captures: dict[str, pd.DataFrame], skeleton: dict) -> pd.DataFrame:
    training = [captures[name] for name in TRAINING]
    mean, ridge, rows = pd.concat(training).mean().drop("speed"), best_ridge(training), []
    for gait, names in HELD_OUT.items():
        for capture in (captures[name] for name in names):
            truth = capture[LAGS:].drop(columns="speed").reset_index(drop=True)
            for model, poses in {
                "mean pose": np.tile(mean, (len(truth), 1)),
                "linear autoregression": autoregression(training, ridge, capture),
                "recurrent GP": fit.simulate(capture[LAGS:], capture[:LAGS]).mean,
            }.items():
                poses = pd.DataFrame(poses, columns=truth.columns)
                ours, theirs = (
                    np.array(list(joints(skeleton, p).values())) for p in (poses, truth)
                )
                degrees = np.sqrt(
                    np.square((poses - truth).drop(columns="root_1").to_numpy()).mean()
                )
                cm = 100 * np.linalg.norm(ours - theirs, axis=-1).mean()
                rows.append({"gait": gait, "model": model, "degrees": degrees, "cm": cm})
    return pd.DataFrame(rows).pivot_table(index="model", columns="gait")


def swing(poses: np.ndarray, names: list[str]) -> np.ndarray:
    """The angle between the thighs, which changes sign twice in a stride."""
    return poses[..., names.index("lfemur_0")] - poses[..., names.index("rfemur_0")]


def stride_rate(angle: np.ndarray) -> float:
    """Strides a second: the peak of the spectrum."""
    spectrum = np.abs(np.fft.rfft((angle - angle.mean()) * np.hanning(len(angle)), 8192))
    return np.fft.rfftfreq(8192, 1 / RATE)[spectrum.argmax()]


def drive(fit: object, captures: dict[str, pd.DataFrame], speed: np.ndarray) -> np.ndarray:
    """Each function draw's poses (draws, frames, channels), from the start of a held-out walk."""
    runs = fit.simulate(pd.DataFrame({"speed": speed}), captures["05"][:LAGS]).functions
    names = fit.schema.outcomes.names
    seen = pd.concat(captures[name] for name in TRAINING)[names].to_numpy()
    low, high, angles = seen.min(0), seen.max(0), swing(runs, names)
    slack = (high - low) / 2 + 1e-3
    wild = ~((runs > low - slack) & (runs < high + slack)).all((1, 2))
    spreads = np.lib.stride_tricks.sliding_window_view(angles, 2 * RATE, 1).std(2)
    frozen = spreads.min(1) < swing(seen, names).std() / 2
    edges = [0, *np.flatnonzero(np.diff(speed)) + 1, len(speed)]
    rates = []
    for first, end in pairwise(edges):
        rates.append([stride_rate(angle[first + RATE : end]) for angle in angles])
        least, median, most = np.quantile(rates[-1], [0, 0.5, 1])
        print(f"  {speed[first]:.2f} m/s: {median:.2f} strides/s ({least:.2f} to {most:.2f})")
    print(f"  of {len(runs)} draws, {wild.sum()} blow up and {frozen.sum()} freeze")
    return runs


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--seed", type=int, default=0)
    options = start(arguments)
    captures = read_captures(options.data / "series" / "mocap_subject35.npz")
    skeleton = read_skeleton(options.data / "series" / "mocap_subject35.asf")
    training, saved = [captures[n] for n in TRAINING], options.out / f"avatar{options.seed}.fit"
    names = [name for name in training[0] if name != "speed"]
    if not saved.exists():
        model = zoo.RecurrentGP(lags=LAGS)
        zoo.fit(model, "auto", training, target=names, seed=options.seed, progress=False).save(
            saved
        )
    fit = zoo.load(saved)
    print(fit.settings, held_out(fit, captures, skeleton).round(2), sep="\n")
    for gait, held in HELD_OUT.items():
        own = [captures[name] for name in held]
        speed = np.mean([capture["speed"].iloc[0] for capture in own])
        rate = np.mean([stride_rate(swing(capture[names].to_numpy(), names)) for capture in own])
        covered = fit.evaluate(own)["coverage_90"]
        print(f"captured {gait}: {speed:.2f} m/s, {rate:.2f} strides/s, {covered:.0%} covered")
    controls = {
        "step": np.repeat([WALK, RUN, WALK], [300, 400, 300]),
        "unseen": np.full(1000, UNSEEN),
    }
    figure = Figure(figsize=(10, 4), layout="constrained")
    for ax, (name, speed) in zip(figure.subplots(2, sharex=True), controls.items(), strict=True):
        print(name)
        runs = drive(fit, captures, speed)
        ax.plot(swing(runs[0], names), lw=1)
        ax.set(
            ylabel="thigh angle (°)",
            title=" → ".join(f"{s:g}" for s in speed[np.r_[True, np.diff(speed) != 0]]) + " m/s",
        )
    ax.set_xlabel("frame")
    figure.savefig(options.out / "avatar.png", dpi=100)
    speed = np.repeat([WALK, RUN, WALK, UNSEEN], [75, 90, 75, 90])
    poses = fit.simulate(pd.DataFrame({"speed": speed}), captures["05"][:LAGS]).functions[0]
    animate(skeleton, pd.DataFrame(poses, columns=names), speed, RATE, options.out / "avatar.gif")


if __name__ == "__main__":
    main()
