"""Makes the tutorial video, the README's loop and its picture, all from a real run. Needs Chromium and ffmpeg.

    python run.py --extra test --extra peers python demos/tutorial.py

The commands run in an empty folder. Their output is shown as it came, though faster.
"""

import base64
import html
import io
import json
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from PIL import Image
from playwright.sync_api import Page, sync_playwright

MEDIA = Path(__file__).resolve().parents[1] / "docs" / "media"
WIDTH, HEIGHT, CAPTION = 1120, 700, 76
STAGES = {
    "Loading": "One command starts it. The built-in scientist needs no account, and knows no head by name.",
    "Screening": "It screens every head with gradients, and confirms the strongest by exact patching.",
    "Trying": "It grows a circuit until that does the task alone, and prunes it.",
    "Asking": "Each head gets a role, from where it looks and what it writes.",
    "Testing": "Then it tests the program's steps against the circuit, and the lab verifies it on held-out rows.",
}
PLOTS = {
    "attribution_patching": "Every experiment leaves a record and a plot. This shows which heads matter, and where.",
    "logit_attribution": "A few late heads write the answer, and some write against it.",
    "path_patching": "Path patching shows which head feeds which.",
}
SECTIONS = {
    "h1": "The report is one offline file. The verdict is the lab's, and its scope stands beside it.",
    "#algorithm": "The algorithm is a program. Each step links to its sites and its evidence.",
    "#circuit": "The circuit is laid out by layer and token position.",
    "#checks": "It had to pass every check on held-out rows, and beat random sets of its size.",
    "#findings": "Every finding cites an experiment, and its numbers come from that record.",
    "#limits": "It says what it does not show, and how to run it all again.",
}


class Film:
    def __init__(self, page: Page, folder: Path) -> None:
        self._page, self._folder = page, folder
        self.frames: list[tuple[Path, float]] = []

    def frame(self, body: str, caption: str, seconds: float) -> tuple[Path, float]:
        self._page.set_content(
            f'<body style="margin:0;font-family:sans-serif"><div style="height:{HEIGHT - CAPTION}px;overflow:hidden">'
            f'{body}</div><div style="height:{CAPTION}px;display:grid;place-items:center;padding:0 40px;color:#fff;'
            f'background:#2166ac;font-size:21px;text-align:center">{html.escape(caption)}</div>'
        )
        self._page.screenshot(path=(path := self._folder / f"{len(self.frames)}.png"))
        self.frames.append((path, seconds))
        return path, 2.5

    def picture(self, png: bytes, caption: str, seconds: float) -> tuple[Path, float]:
        source = f"data:image/png;base64,{base64.b64encode(png).decode()}"
        return self.frame(f'<img src="{source}" style="width:100%;height:100%;object-fit:contain">', caption, seconds)

    def terminal(self, lines: list[str], caption: str, seconds: float) -> tuple[Path, float]:
        box = "height:100%;box-sizing:border-box;padding:16px;display:flex;flex-direction:column-reverse"
        text = (
            f'<pre style="margin:0 0 auto;font-size:15px;white-space:pre-wrap">{html.escape(chr(10).join(lines))}</pre>'
        )
        return self.frame(f'<div style="{box};color:#e4e8ec;background:#14171a">{text}</div>', caption, seconds)


def typed(folder: Path, *arguments: str) -> list[str]:
    environment = {name: value for name, value in os.environ.items() if name != "GLASSBOX_HOME"}
    command, pipe = [sys.executable, "-m", "glassbox", *arguments], subprocess.PIPE
    done = subprocess.run(command, cwd=folder, env=environment, stdout=pipe, stderr=subprocess.STDOUT, check=True)
    return [f"$ glassbox {shlex.join(arguments)}", *done.stdout.decode().splitlines()]


def encode(frames: list[tuple[Path, float]], target: Path, *options: str) -> None:
    script = frames[0][0].with_name("frames.txt")
    script.write_text(
        "".join(f"file {path.name}\nduration {seconds}\n" for path, seconds in [*frames, (frames[-1][0], 0)])
    )
    subprocess.run(["ffmpeg", "-y", "-v", "error", "-f", "concat", "-i", script, *options, target], check=True)


def shoot(film: Film, report: Page, folder: Path, lines: list[str], minutes: float) -> list[tuple[Path, float]]:
    """Returns the frames of the loop."""
    title = "<h1 style='margin:220px 0 0;font-size:64px'>glassbox</h1><p style='font-size:26px'>"
    question = "“When Mary and John went to the store, John gave a drink to …”"
    film.frame(f"<center>{title}{question}</center>", "How does GPT-2 know which name comes next?", 6)
    caption = STAGES["Loading"]
    for count, line in enumerate(lines, 1):
        caption = STAGES.get(line.partition(" ")[0], caption)
        film.terminal(lines[:count], caption, 3 if count == 1 else 36 / len(lines))
    loop = [film.terminal(lines, f"That took {minutes:.0f} minutes on {os.cpu_count()} CPU cores.", 5)]

    investigation = folder / "investigations" / "gpt2-ioi"
    entries = [json.loads(line) for line in (investigation / "notebook.jsonl").read_bytes().splitlines()]
    for primitive, caption in PLOTS.items():
        id = next(entry["id"] for entry in entries if entry.get("primitive") == primitive)
        film.picture((investigation / "plots" / f"{id}.png").read_bytes(), caption, 5)

    report.goto((investigation / "report.html").as_uri())
    report.wait_for_selector("body[data-drawn]")
    for selector, caption in SECTIONS.items():
        report.eval_on_selector(selector, "each => each.scrollIntoView()")
        loop.append(film.picture(report.screenshot(), caption, 6))
        if selector == "#findings":
            attention = report.locator(".attention").first
            attention.evaluate("each => each.scrollIntoView({block: 'end'})")
            for token in attention.locator("button").all()[2:]:
                token.hover()
                film.picture(report.screenshot(), "The heat maps and the attention patterns are interactive.", 0.5)

    lines = typed(folder, "install")
    film.terminal(lines, "To have Claude Code be the scientist, install the lab's server and type /investigate.", 6)
    film.terminal(
        [*lines, *typed(folder, "list")], "For your own behavior, give --data FILE in the place of --task.", 6
    )
    return loop[:5]


def portray(report: Page) -> None:
    """The report's opening and its circuit, side by side."""
    report.set_viewport_size({"width": 920, "height": 800})
    picture = Image.new("RGB", (1840, 800))
    for left, selector in ((0, "h1"), (920, "#circuit")):
        report.eval_on_selector(selector, "each => { each.scrollIntoView(); scrollBy(0, -16); }")
        picture.paste(Image.open(io.BytesIO(report.screenshot())), (left, 0))
    picture.quantize(128).save(MEDIA / "report.png", optimize=True)


def main() -> None:
    MEDIA.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as name:
        folder, started = Path(name), time.monotonic()
        lines = typed(folder, "investigate", "gpt2", "--task", "ioi")
        minutes = (time.monotonic() - started) / 60
        with sync_playwright() as playwright:
            browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
            film = Film(browser.new_page(viewport={"width": WIDTH, "height": HEIGHT}), folder)
            report = browser.new_page(viewport={"width": WIDTH * 6 // 5, "height": (HEIGHT - CAPTION) * 6 // 5})
            loop = shoot(film, report, folder, lines, minutes)
            portray(report)
        encode(
            film.frames, MEDIA / "tutorial.mp4", "-r", "5", "-crf", "30", "-tune", "stillimage", "-pix_fmt", "yuv420p"
        )
        encode(
            loop,
            MEDIA / "loop.gif",
            "-vsync",
            "vfr",
            "-vf",
            "scale=840:-1,split[a][b];[a]palettegen=32[p];[b][p]paletteuse=dither=none",
        )


if __name__ == "__main__":
    main()
