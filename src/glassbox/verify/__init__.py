"""The sceptic: puts a hypothesis to the test on sealed rows, and writes the verdict."""
