"""A trend plus a periodic kernel on the Mauna Loa CO₂ record, predicting twenty years ahead."""

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

import zoo
from benchmarks.harness import parser, start


def cycle(values: np.ndarray) -> np.ndarray:
    """Monthly values less their centred mean over a year, without six months at each end."""
    return values[6:-6] - np.convolve(values, np.r_[0.5, np.ones(11), 0.5] / 12, "valid")


def main() -> None:
    options = start(parser(__doc__))
    table = pd.read_csv(options.data / "series" / "mauna_loa_monthly.csv")
    table = table[table["decimal_date"] < 2026]
    year, co2 = table["decimal_date"].to_numpy(), table["co2_ppm"].to_numpy()
    seen = year < 2006
    recipe = zoo.DeepGP(kernel=("linear", "rbf", "periodic"))
    fit = zoo.fit(recipe, "auto", year[seen], co2[seen], progress=False)
    prediction = fit.predict(year)
    print(fit.settings)
    for name, rows in (
        ("training", seen),
        ("2006–2015", ~seen & (year < 2016)),
        ("2006–2025", ~seen),
    ):
        print(name, fit.evaluate(year[rows], co2[rows]))
    ours, real = cycle(prediction.mean)[-60:], cycle(co2)[-60:]
    print(
        f"yearly cycle in the last five years: correlation {np.corrcoef(ours, real)[0, 1]:.3f}, "
        f"spread {ours.std():.2f} ppm against {real.std():.2f} measured"
    )
    figure = Figure(figsize=(8, 3.8), layout="constrained")
    ax = figure.subplots()
    ax.fill_between(year, *prediction.interval(0.9), alpha=0.3, lw=0, label="90% interval")
    ax.plot(year, prediction.mean, lw=1, label="mean")
    ax.plot(year, co2, color="black", lw=0.5, label="measured")
    ax.axvline(2006, color="grey", ls=":", label="end of training data")
    ax.set(xlabel="year", ylabel="CO₂ (ppm)")
    ax.legend(frameon=False)
    figure.savefig(options.out / "mauna_loa_gp.png", dpi=110)


if __name__ == "__main__":
    main()
