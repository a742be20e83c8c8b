"""Starts the lab's server for Claude Code's plugin, with whichever Python has glassbox. It needs only Python itself.

An installed plugin is a copy of this folder alone, so the environment is sought in the clone that it came from.
"""

import importlib.util
import json
import os
import subprocess
import sys
from pathlib import Path


def clones():
    yield from Path(__file__).resolve().parents[3:4]
    settings = Path(os.environ.get("CLAUDE_CONFIG_DIR") or Path.home() / ".claude")
    known = settings / "plugins" / "known_marketplaces.json"
    location = json.loads(known.read_bytes()).get("glassbox", {}).get("installLocation") if known.exists() else None
    if location:
        yield Path(location)


def interpreter():
    if importlib.util.find_spec("glassbox"):
        return sys.executable
    for clone in clones():
        python = clone / ".venv" / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
        if python.exists() and (clone / "src" / "glassbox").is_dir():
            return str(python)
    sys.exit("No Python has glassbox. Run python run.py setup in its clone, or set GLASSBOX_PYTHON to one that has it.")


if __name__ == "__main__":
    command = [interpreter(), "-P", "-m", "glassbox.mcp"]
    if os.name == "nt":  # There, exec would end this process, and the client would take the server for dead.
        sys.exit(subprocess.call(command))
    os.execv(command[0], command)
