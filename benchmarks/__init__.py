"""Run from the repository's root, as in `python -m benchmarks.uci --data FOLDER`."""
