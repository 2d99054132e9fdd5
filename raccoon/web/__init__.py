"""The status page and the Prometheus metrics, as pure functions of a snapshot."""
