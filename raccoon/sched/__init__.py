"""Planning when and where jobs start. Nothing here reads a clock, so the daemon and a simulation run the same code."""
