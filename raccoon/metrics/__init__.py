"""Supermon s-expressions in, Ganglia XML out. Nothing here touches a socket or a clock."""
