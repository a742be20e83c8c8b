"""The nine tools. Each is declared once, as a method of `Lab`, from which its MCP tool and its command are derived."""
