"""What belongs to the process: files, ranks, memory limits and Pyro's global state."""
