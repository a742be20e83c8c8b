"""Serves the lab over MCP on standard input and output, as `python -m glassbox.mcp`."""
