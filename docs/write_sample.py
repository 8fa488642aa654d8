"""Make reports/sample and docs/report.png from a finished demo: `python docs/write_sample.py DEMO_FOLDER`.

It copies the runs without their models, rewrites this machine's paths as paths in the repository, draws the pages
again, and photographs one with Chromium.
"""

from __future__ import annotations

import contextlib
import re
import shutil
import sys
from pathlib import Path

from playwright.sync_api import sync_playwright

import rmkit

ROOT = Path(__file__).resolve().parents[1]
SAMPLE = Path("reports/sample")
SCREENSHOT = Path("docs/report.png")
COPIED = ("config.yaml", "summary.json", "metrics.csv", "examples.jsonl", "examples.csv")
ABOVE_THE_PACKAGE = re.compile(r"/[^\s\"'`]*/(?=rmkit/commands/demo_data)")


def copy_run(source: Path, target: Path, demo_folder: str) -> None:
    """`demo_folder` is the path under which the run's files name the demo."""
    target.mkdir(parents=True)
    for name in COPIED:
        if (source / name).is_file():
            text = (source / name).read_bytes().decode()
            text = ABOVE_THE_PACKAGE.sub("", text).replace(demo_folder, SAMPLE.as_posix())
            (target / name).write_bytes(text.encode())


def photograph(page_file: Path) -> None:
    """The top of a page, as the README shows it."""
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 1200, "height": 960})
        page.goto(page_file.resolve().as_uri())
        page.screenshot(path=SCREENSHOT)


def main(folder: str) -> None:
    """Replace the sample and the screenshot."""
    demo = rmkit.Run.open(Path(folder).resolve())
    if demo.command != "demo" or demo.status == "broken" or demo.path == ROOT / SAMPLE:
        sys.exit(f"{folder} should be a finished `rmkit demo`, outside {SAMPLE}.")
    stages = [stage["name"] for stage in demo.summary["details"]["stages"]]
    with contextlib.chdir(ROOT):
        shutil.rmtree(SAMPLE)
        for name in ("", *stages):
            copy_run(demo.path / name, SAMPLE / name, demo.summary["folder"])
        for name in (*stages, ""):
            rmkit.report(SAMPLE / name)
        photograph(SAMPLE / "train-rm" / "report.html")


if __name__ == "__main__":
    main(*sys.argv[1:])
