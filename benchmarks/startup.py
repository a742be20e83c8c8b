"""Seconds from starting the MCP server until a client has its list of tools.

    python run.py python benchmarks/startup.py

A server that only imports the MCP SDK is timed beside it, since that import is most of the wait.
"""

import sys
import time
from statistics import median

import anyio
from mcp import Client, StdioServerParameters

ROUNDS = 7
SERVERS = {
    "glassbox": ["-m", "glassbox.mcp"],
    "an empty server": ["-c", "from mcp.server import MCPServer; MCPServer('empty').run()"],
}


async def seconds(arguments: list[str]) -> float:
    started = time.perf_counter()
    async with Client(StdioServerParameters(command=sys.executable, args=arguments)) as client:
        await client.list_tools()
        return time.perf_counter() - started


async def main() -> None:
    rounds = [[await seconds(arguments) for arguments in SERVERS.values()] for _ in range(ROUNDS)]
    for name, times in zip(SERVERS, zip(*rounds, strict=True), strict=True):
        print(f"{name}: median {median(times):.2f} s, slowest {max(times):.2f} s")


if __name__ == "__main__":
    anyio.run(main)
