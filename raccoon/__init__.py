"""Raccoon, a batch resource manager and monitor. `raccoon.client` is public; every other module is internal."""

__version__ = "0.2.0"
