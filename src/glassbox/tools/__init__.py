"""Offers the nine tools. Each is declared once, as a method of `Lab`; its MCP tool and its command derive from that."""
