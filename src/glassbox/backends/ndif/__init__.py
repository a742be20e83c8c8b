"""The `ndif` backend runs plans remotely through nnsight, on the public service or a cluster of one's own."""
