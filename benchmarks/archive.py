"""Keeps an investigation in the repository: its records as an archive, and its report without the pictures.

    python run.py python benchmarks/archive.py investigations/gpt2-ioi benchmarks/runs/mine

That writes benchmarks/runs/mine.records.zip and benchmarks/runs/mine/report.md. Every glassbox command takes the kept
run as it does a folder, and `glassbox open` draws the pictures again.
"""

import argparse
import re
import shutil
import zipfile
from pathlib import Path

STATE = ("notebook.jsonl", "run.json", "datasets/*", "records/*", "directions/*", "saes/*", "families/*")
NO_PICTURES = "This copy has no pictures. `glassbox open` on its folder draws them from the archive beside it."


def keep(investigation: Path, kept: Path, with_report: bool = True) -> None:
    """Replace the kept run. The archive has no dates, so the same records always give the same bytes."""
    files = {path.relative_to(investigation): path.read_bytes() for glob in STATE for path in investigation.glob(glob)}
    report = (investigation / "report.md").read_text("utf-8") if with_report else ""
    kept.parent.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(kept.parent / f"{kept.name}.records.zip", "w") as archive:
        for path in sorted(files):
            archive.writestr(zipfile.ZipInfo(path.as_posix()), files[path], zipfile.ZIP_DEFLATED, compresslevel=9)
    shutil.rmtree(kept, ignore_errors=True)
    if with_report:
        # The diagram's caption goes with it.
        text = re.sub(r"^!\[.*\]\(plots/\w+(\.png\)|-circuit\.svg\)\n\n.*)\n+", "", report, flags=re.MULTILINE)
        title, body = text.split("\n", 1)
        kept.mkdir()
        (kept / "report.md").write_text(f"{title}\n\n{NO_PICTURES}\n{body.rstrip()}\n", "utf-8")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("investigation", type=Path)
    parser.add_argument("kept", type=Path)
    parser.add_argument("--no-report", action="store_true", help="keep the archive alone")
    options = parser.parse_args()
    keep(options.investigation, options.kept, with_report=not options.no_report)
