"""How long to train and how hard to regularise, settled on held-out rows."""
