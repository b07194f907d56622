"""Five ReLU layers with dropout on the Mauna Loa CO₂ record, predicting twenty years ahead."""

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

import zoo
from benchmarks.harness import parser, start


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--members", type=int, default=4)
    options = start(arguments)
    table = pd.read_csv(options.data / "series" / "mauna_loa_monthly.csv")
    table = table[table["decimal_date"] < 2026]
    year, co2 = table["decimal_date"].to_numpy(), table["co2_ppm"].to_numpy()
    seen = year < 2006
    network = zoo.BNN(hidden=(128,) * 5, activation="relu", likelihood="normal", noise="shared")
    fit = zoo.fit(
        network, "dropout", year[seen], co2[seen], members=options.members, progress=False
    )
    draws, single = fit.predict(year, draws=1000), fit.predict(year, weights="mean")
    inside, far = draws.epistemic_std[seen].mean(), draws.epistemic_std[-1]
    print(fit.settings)
    print(f"epistemic spread: {inside:.2f} ppm inside, {far:.2f} at the end, {far / inside:.1f}×")
    figure = Figure(figsize=(10, 3.8), layout="constrained")
    panels = figure.subplots(1, 2, sharey=True)
    for ax, name, prediction in zip(
        panels, ("Mean weights", "Dropout draws"), (single, draws), strict=True
    ):
        low, high = prediction.interval(0.9)
        covered = (low <= co2) & (co2 <= high)
        rmse = np.sqrt(np.mean((prediction.mean - co2)[~seen] ** 2))
        print(
            f"{name}: 90% intervals cover {covered[seen].mean():.1%} of training months and "
            f"{covered[~seen].mean():.1%} of later ones, with RMSE {rmse:.1f} ppm there"
        )
        ax.fill_between(year, low, high, alpha=0.3, lw=0, label="90% interval")
        ax.plot(year, prediction.mean, label="mean")
        ax.plot(year, co2, color="black", lw=0.5, label="measured")
        ax.axvline(2006, color="grey", ls=":", label="end of training data")
        ax.set(title=name, xlabel="year")
    panels[0].set_ylabel("CO₂ (ppm)")
    panels[0].legend(frameon=False)
    figure.savefig(options.out / "mauna_loa.png", dpi=110)


if __name__ == "__main__":
    main()
