"""`zoo.fit`, `zoo.compare` and the demo, which take data through every other folder."""
