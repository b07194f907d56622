"""Which fit `zoo.fit` returns. mypy checks this file, and nothing runs it."""

from typing import assert_type

import zoo

assert_type(zoo.fit(zoo.BNN(), "auto", "rows.csv", target="y", steps=5), zoo.OutcomeFit)
assert_type(zoo.fit(zoo.DeepGP(), "auto", [[1.0]], [2.0]), zoo.OutcomeFit)
assert_type(zoo.fit(zoo.VAE(), "auto", "rows.csv", seed=1), zoo.LatentFit)
assert_type(zoo.fit(zoo.VAE(), "auto", "rows.csv", target="y"), zoo.OutcomeFit)
assert_type(zoo.fit(zoo.GPLVM(), "auto", "rows.csv"), zoo.GPLVMFit)
assert_type(zoo.fit(zoo.RecurrentGP(), "auto", "rows.csv", target="y"), zoo.SequenceFit)
assert_type(zoo.fit(lambda x, y: None, "auto", "rows.csv", target="y"), zoo.ProgramFit)
