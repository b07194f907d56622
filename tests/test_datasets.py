import numpy as np

from zoo import datasets


def test_diabetes_is_in_its_own_units():
    table = datasets.diabetes()
    assert table.shape == (442, 11)
    assert table.loc[0, ["age", "bmi", "progression"]].tolist() == [59, 32.1, 151]


def test_wine_has_named_classes():
    table = datasets.wine()
    assert table.shape == (178, 14)
    assert table["cultivar"].value_counts().to_dict() == {"A": 59, "B": 71, "C": 48}


def test_digits_are_grey_images_with_labels():
    images, labels = datasets.digits()
    assert (images.shape, images.dtype) == ((1797, 8, 8), np.float32)
    assert (images.min(), images.max()) == (0, 1)
    assert labels.shape == (1797,) and labels[:10].tolist() == list(range(10))
