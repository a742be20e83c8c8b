"""Runs glassbox from a clone, with nothing but Python 3.11 to 3.14. Makes the environment in .venv if it is missing.

python run.py                 investigate how GPT-2 picks the name that was not repeated
python run.py test [ARGS]     run the tests; ARGS go to pytest
python run.py lint            run ruff, mypy and the import contracts
python run.py setup           only make the environment
python run.py python ARGS     run the environment's Python
python run.py ARGS            any other glassbox command, such as: investigate gpt2 --data rows.jsonl
"""

import argparse
import hashlib
import json
import os
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent
ENVIRONMENT = ROOT / ".venv"
PYTHON = ENVIRONMENT / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
STATE = ENVIRONMENT / "glassbox.json"
PINS = ROOT / "constraints.txt"

TORCH = "torch==2.13.0"
MAIN_JOB = ["investigate", "gpt2", "--task", "ioi"]
LINTERS = [
    ["-m", "ruff", "check"],
    ["-m", "ruff", "format", "--check"],
    ["-m", "mypy"],
    ["-c", "from importlinter.cli import lint_imports_command; lint_imports_command()"],
]


def python(*arguments: str, cwd: Path | None = None, stdout: int | None = None) -> int:
    return subprocess.call([str(PYTHON), *arguments], cwd=cwd, stdout=stdout)


def install(*arguments: str) -> None:
    # Standard output is kept for the command's own result.
    if python("-m", "pip", "install", "--disable-pip-version-check", "--quiet", *arguments, stdout=sys.stderr.fileno()):
        sys.exit("The installation failed; pip's reason is above. Run the same command again to go on from here.")


def prepare(extras: set[str], torch: str | None, index: str | None) -> None:
    """Install what is missing. The choice of torch is remembered until another is made."""
    state = json.loads(STATE.read_text()) if STATE.exists() and PYTHON.exists() else {}
    build = [torch or TORCH, index] if torch or index else state.get("torch", [TORCH, None])
    wanted = {
        "torch": build,
        "extras": sorted(extras | set(state.get("extras", ()))),
        "inputs": hashlib.sha256(PINS.read_bytes() + (ROOT / "pyproject.toml").read_bytes() + bytes(ROOT)).hexdigest(),
    }
    if wanted == state:
        return
    print("Preparing the environment in .venv. The first time, this takes a few minutes.", file=sys.stderr)
    if not state:
        try:
            venv.create(ENVIRONMENT, with_pip=True)
        except (OSError, subprocess.CalledProcessError) as error:
            sys.exit(f"Cannot make .venv ({error}). On Debian or Ubuntu, install python3-venv.")
    if build != state.get("torch"):
        # Builds share a version number, so pip would keep the one that is there.
        if state:
            python("-m", "pip", "uninstall", "--quiet", "--yes", "torch")
            STATE.unlink()
        install(build[0], *(["--index-url", build[1]] if build[1] else []))
    install(
        "--constraint",
        str(PINS),
        "--editable",
        str(ROOT) + (f"[{','.join(wanted['extras'])}]" * bool(wanted["extras"])),
    )
    STATE.write_text(json.dumps(wanted))


def main() -> int:
    if sys.version_info < (3, 11):  # noqa: UP036
        sys.exit("glassbox needs Python 3.11 or later.")
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--torch", metavar="REQUIREMENT", help=f"the torch to install (default: {TORCH})")
    parser.add_argument(
        "--torch-index", metavar="URL", help="the index of a CPU, CUDA or ROCm build, from PyTorch's site"
    )
    parser.add_argument("--extra", action="append", default=[], help="also install this optional part, such as peers")
    parser.add_argument("command", nargs=argparse.REMAINDER)
    options = parser.parse_args()
    if sys.version_info >= (3, 15) and not PYTHON.exists():
        sys.exit("The pinned packages have no builds for this Python. Use Python 3.11 to 3.14.")
    name, *rest = options.command or MAIN_JOB

    prepare({*options.extra, *({name} & {"test", "lint"})}, options.torch, options.torch_index)
    if name == "test":
        return python("-m", "pytest", *rest, cwd=ROOT)
    if name == "lint":
        return max(abs(python(*linter, cwd=ROOT)) for linter in LINTERS)
    if name == "setup":
        print(PYTHON)
        return 0
    return python(*rest) if name == "python" else python("-m", "glassbox", name, *rest)


if __name__ == "__main__":
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit(130)
