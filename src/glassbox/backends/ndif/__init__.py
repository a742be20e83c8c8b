"""The `ndif` backend: remote execution through nnsight, on the public service or a cluster of one's own."""
