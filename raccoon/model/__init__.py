"""Frozen values that every layer shares. Nothing here touches the outside world."""
