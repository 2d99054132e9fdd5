"""Site policy as pure functions."""
