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
PROMPT = "When Mary and John went to the store, John gave a drink to"
UNSURE_PROMPT = "The Eiffel Tower is located in the city of"
STAGES = {
    "Loading": "One command starts it, from one prompt. It needs no dataset and no account.",
    "Finding": "It finds the words that matter, and grows a family of prompts, which you can edit.",
    "Editing": "It searches for the shortest program that gives the model's answers.",
    "Looking": "It attacks the program, and then seeks each of its steps inside the model.",
    "Pruning": "It prunes the model to a circuit, and gives each head a role.",
    "Verifying": "The lab then tests all of that on prompts that the scientist never saw.",
}
PLOTS = {
    "alignment": "Every experiment leaves a record and a plot. This one seeks a step among the heads.",
    "logit_attribution": "A few late heads write the answer, and some write against it.",
}
SECTIONS = {
    "h1": "The report opens with an example, the algorithm in words, and how far to trust each part.",
    "#example": "The example goes through the program. Change a step inside the model, and its answer follows.",
    "#circuit": "The circuit is grouped by step and role. A step, its sites and its evidence light up together.",
    "#checks": "It had to pass every check on held-out rows, and beat random sets of its size.",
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


def visit(report: Page, investigation: Path) -> None:
    """Open a report, with its first step lit up."""
    report.goto((investigation / "report.html").as_uri())
    report.wait_for_selector("body[data-drawn]")
    report.evaluate("document.querySelector('.card.confirmed')?.dispatchEvent(new Event('click', {bubbles: true}))")


def shoot(film: Film, report: Page, folder: Path, lines: list[str], minutes: float) -> list[tuple[Path, float]]:
    """Returns the frames of the loop."""
    title = "<h1 style='margin:220px 0 0;font-size:64px'>glassbox</h1><p style='font-size:26px'>"
    question = f"“{PROMPT} …”"
    film.frame(f"<center>{title}{question}</center>", "How does GPT-2 know which name comes next?", 6)
    caption = STAGES["Loading"]
    for count, line in enumerate(lines, 1):
        caption = STAGES.get(line.partition(" ")[0], caption)
        film.terminal(lines[:count], caption, 3 if count == 1 else 36 / len(lines))
    loop = [film.terminal(lines, f"That took {minutes:.0f} minutes on {os.cpu_count()} CPU cores.", 5)]

    investigation = folder / "investigations" / "names"
    entries = [json.loads(line) for line in (investigation / "notebook.jsonl").read_bytes().splitlines()]
    for primitive, caption in PLOTS.items():
        id = [entry["id"] for entry in entries if entry.get("primitive") == primitive][
            -1 if primitive == "alignment" else 0
        ]
        film.picture((investigation / "plots" / f"{id}.png").read_bytes(), caption, 5)

    visit(report, investigation)
    for selector, caption in SECTIONS.items():
        report.eval_on_selector(selector, "each => each.scrollIntoView()")
        loop.append(film.picture(report.screenshot(), caption, 7))

    lines = typed(folder, "investigate", "gpt2", "--prompt", UNSURE_PROMPT, "--name", "tower")
    film.terminal(lines, "Where no family can be grown, the lab explains the prompt alone.", 7)
    visit(report, folder / "investigations" / "tower")
    report.eval_on_selector(".graph", "each => each.scrollIntoView()")
    caption = "Its graph can be explored, and each group was tested in the real model."
    loop.insert(4, film.picture(report.screenshot(), caption, 4))
    for _ in range(3):
        report.locator(".graph section li button").first.evaluate("each => each.click()")
        film.picture(report.screenshot(), caption, 3)

    lines = typed(folder, "install")
    film.terminal(lines, "To have Claude Code be the scientist, install the lab's server and type /investigate.", 6)
    film.terminal(
        [*lines, *typed(folder, "list")], "For your own behavior, give --data FILE in the place of --prompt.", 6
    )
    return loop[:5]


def portray(report: Page) -> None:
    """The report's opening and its circuit, side by side."""
    report.set_viewport_size({"width": 920, "height": 760})
    picture = Image.new("RGB", (1840, 760))
    for left, selector in ((0, "h1"), (920, "#circuit")):
        report.eval_on_selector(selector, "each => { each.scrollIntoView(); scrollBy(0, -16); }")
        picture.paste(Image.open(io.BytesIO(report.screenshot())), (left, 0))
    picture.quantize(128).save(MEDIA / "report.png", optimize=True)


def main() -> None:
    MEDIA.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as name:
        folder, started = Path(name), time.monotonic()
        lines = typed(folder, "investigate", "gpt2", "--prompt", PROMPT, "--name", "names")
        minutes = (time.monotonic() - started) / 60
        with sync_playwright() as playwright:
            browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
            film = Film(browser.new_page(viewport={"width": WIDTH, "height": HEIGHT}), folder)
            report = browser.new_page(viewport={"width": WIDTH * 6 // 5, "height": (HEIGHT - CAPTION) * 6 // 5})
            loop = shoot(film, report, folder, lines, minutes)
            visit(report, folder / "investigations" / "names")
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
