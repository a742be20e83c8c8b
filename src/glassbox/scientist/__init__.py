"""The two scientists, built-in and Claude Code. They use only the nine tools."""
