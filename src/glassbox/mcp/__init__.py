"""The MCP server on stdio: `python -m glassbox.mcp`."""
