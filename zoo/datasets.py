"""Small real data sets to try things on. They ship with scikit-learn, so nothing is downloaded."""

import numpy as np
import pandas as pd
from sklearn.datasets import load_diabetes, load_digits, load_wine

__all__ = ["diabetes", "digits", "wine"]


def diabetes() -> pd.DataFrame:
    """442 patients: ten measurements in their own units, and `progression` a year later.

    From Efron, Hastie, Johnstone and Tibshirani (2004), "Least Angle Regression".
    """
    table = load_diabetes(as_frame=True, scaled=False).frame
    return table.rename(columns={"target": "progression"}).astype({"age": int, "sex": int})


def wine() -> pd.DataFrame:
    """178 Italian wines: thirteen chemical measurements, and the `cultivar`, "A", "B" or "C".

    From Forina et al., PARVUS, by way of the UCI Machine Learning Repository.
    """
    source = load_wine(as_frame=True)
    return source.data.assign(cultivar=source.target.map(dict(enumerate("ABC"))))


def digits() -> tuple[np.ndarray, np.ndarray]:
    """1,797 handwritten digits: (N, 8, 8) grey levels in [0, 1], and their (N,) labels.

    From Alpaydin and Kaynak (1998), by way of the UCI Machine Learning Repository.
    """
    source = load_digits()
    return (source.images / 16).astype(np.float32), source.target
