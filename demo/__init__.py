"""Two simulated robots, for `make demo` and for the manual's examples."""
