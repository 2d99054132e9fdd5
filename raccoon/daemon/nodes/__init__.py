"""The master's side of the nodes: what they are, and the leases that let jobs onto them."""
