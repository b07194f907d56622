"""A Pyro function as a graph, and the ways to run one. Knows no objective."""
