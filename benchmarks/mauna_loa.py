"""Twenty years of Mauna Loa's CO₂, by five ReLU layers with dropout and by the default GP."""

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
    seen, record = year < 2006, table[["month", "co2_ppm"]]
    network = zoo.BNN(hidden=(128,) * 5, activation="relu", likelihood="normal", noise="shared")
    fit = zoo.fit(
        network, "dropout", year[seen], co2[seen], members=options.members, progress=False
    )
    gp = zoo.fit(zoo.DeepGP(), "auto", record[seen], target="co2_ppm", time="month")
    draws = fit.predict(year, draws=1000)
    inside, far = draws.epistemic_std[seen].mean(), draws.epistemic_std[-1]
    print(f"epistemic spread: {inside:.2f} ppm inside, {far:.2f} at the end, {far / inside:.1f}×")
    figure = Figure(figsize=(10, 3.8), layout="constrained")
    panels = figure.subplots(1, 2, sharey=True)
    shown = {"A dropout network": draws, "DeepGP with time=": gp.predict(record)}
    for ax, (name, prediction) in zip(panels, shown.items(), strict=True):
        low, high = prediction.interval(0.9)
        covered = (low <= co2) & (co2 <= high)
        rmse = np.sqrt(np.mean((prediction.mean - co2)[~seen] ** 2))
        print(
            f"{name}: 90% intervals cover {covered[seen].mean():.1%} of training months and "
            f"{covered[~seen].mean():.1%} of later ones, with RMSE {rmse:.1f} ppm there"
        )
        ax.fill_between(year, low, high, alpha=0.3, lw=0, label="90% interval")
        ax.plot(year, prediction.mean, lw=1, label="mean")
        ax.plot(year, co2, color="black", lw=0.5, label="measured")
        ax.axvline(2006, color="grey", ls=":", label="end of training data")
        ax.set(title=f"{name} covers {covered[~seen].mean():.0%} of later months", xlabel="year")
    panels[0].set_ylabel("CO₂ (ppm)")
    panels[0].legend(frameon=False)
    figure.savefig(options.out / "mauna_loa.png", dpi=110)


if __name__ == "__main__":
    main()
