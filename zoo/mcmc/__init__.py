"""Hamiltonian Monte Carlo: NUTS for the weights, and short chains for rows' latents."""
