"""Runs the rungs of ioi.toml that have not run yet, and writes LADDER.md. Takes the options of `glassbox ladder`.

python run.py --extra gguf --extra 4bit --extra ndif python ladder/run_ladder.py [--rung NAME] [--ray ADDRESS]
"""

import subprocess
import sys
from pathlib import Path

sys.exit(
    subprocess.call([sys.executable, "-m", "glassbox", "ladder", Path(__file__).with_name("ioi.toml"), *sys.argv[1:]])
)
