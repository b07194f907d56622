"""Free simulation of the second half of three system-identification series, with one setting."""

import numpy as np
import pandas as pd

import zoo
from benchmarks.harness import Ledger, parser, start

PR_SSM = {"actuator": 0.446, "drive": 0.332, "ballbeam": 0.045}


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--seeds", type=int, default=1)
    options = start(arguments)

    def job(name: str, seed: int) -> dict[str, float]:
        table = pd.read_csv(options.data / "series" / f"{name}.csv")
        train, test = table[: len(table) // 2], table[len(table) // 2 :]
        fit = zoo.fit(zoo.RecurrentGP(), "auto", train, target="y", seed=seed, progress=False)
        baseline = np.sqrt(np.mean((test["y"] - train["y"].mean()) ** 2))
        return fit.evaluate(test, history=train) | {"training mean": baseline}

    ledger = Ledger(options.out / "systems.jsonl")
    for seed in range(options.seeds):
        for name in PR_SSM:
            ledger.once(job, name=name, seed=seed)
    results = ledger.frame().sort_values(["name", "seed"])
    print(results.assign(**{"PR-SSM": results["name"].map(PR_SSM)}).round(3).to_string(index=False))


if __name__ == "__main__":
    main()
