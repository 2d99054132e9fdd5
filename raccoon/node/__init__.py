"""The node daemon, and the steps that run under its leases."""
