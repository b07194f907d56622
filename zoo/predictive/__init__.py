"""From draws of the weights to distributions: mixtures, imputation and simulation."""
