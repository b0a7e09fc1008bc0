"""Opens both pages in Firefox, light and dark, narrow and wide. Needs firefox and geckodriver on the PATH."""

import argparse
import base64
import itertools
import json
import math
import random
import shutil
import subprocess
import tempfile
import urllib.request
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

HOSTILE = '</p></title><img src=x onerror="alert(1)"><script>alert(1)</script> &amp; ' + "w" * 90
SECTIONS = "verdict quality recipe errors tuning distillation completions time fallbacks command"
BUILT_IN = Path(__file__).resolve().parents[2] / "host/assets/tiny-llama"
BLOCKS = 94
FACTS = """
const all = selector => [...document.querySelectorAll(selector)], root = document.documentElement;
const lightness = colour => colour.match(/\\d+/g).slice(0, 3).reduce((sum, part) => sum + part / 765, 0);
const right = element => element.getBoundingClientRect().right;
const spills = element => right(element) > right(element.closest("section"));
return {
    sections: all("section[id]").map(section => section.id),
    foreign: all("script, link, object, [src], [href]").length + performance.getEntriesByType("resource").length,
    overflow: root.scrollWidth - root.clientWidth + all("section *").filter(spills).length,
    page: lightness(getComputedStyle(document.body).backgroundColor),
    ink: lightness(getComputedStyle(document.body).color),
    cells: all(".map td[title]").filter(cell => cell.getBoundingClientRect().width > 0).length,
    colours: new Set(all(".map td[title]").map(cell => getComputedStyle(cell).backgroundColor)).size,
    curves: all(".plot path").filter(path => path.getBoundingClientRect().width > 100).length,
    said: all(".said").map(element => element.textContent),
    commands: all("pre").map(element => element.textContent),
    dots: all(".plot circle").length,
    width: innerWidth,
    height: root.scrollHeight,
};
"""


def call(address: str, body: object = None, method: str = "POST") -> Any:
    request = urllib.request.Request(address, json.dumps(body).encode() if body else None, method=method)
    request.add_header("Content-Type", "application/json")
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=120) as response:
        return json.load(response)["value"]


@contextmanager
def firefox(is_dark: bool) -> Iterator[str]:
    """Gives the address of a WebDriver session."""
    program = Path(shutil.which("firefox") or "firefox").resolve()
    # conda-forge's `firefox` is a script, which geckodriver refuses.
    binary = next((path for path in [program.parent / "FirefoxApp/firefox"] if path.exists()), program)
    preferences = {"layout.css.prefers-color-scheme.content-override": 0 if is_dark else 1}
    options = {"binary": str(binary), "args": ["-headless"], "prefs": preferences}
    command = ["geckodriver", "--port", "0", "--websocket-port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as driver:
        try:
            assert driver.stdout
            address = f"http://{driver.stdout.readline().split()[-1]}/session"
            session = call(address, {"capabilities": {"alwaysMatch": {"moz:firefoxOptions": options}}})["sessionId"]
            try:
                yield f"{address}/{session}"
            finally:
                call(f"{address}/{session}", method="DELETE")
        finally:
            driver.terminate()


def look(session: str, page: Path, width: int, picture: Path | None) -> dict[str, Any]:
    # A window cannot be as narrow as a phone, but a frame can.
    frame = page.with_name("frame.html")
    frame.write_text(f'<body style="margin:0"><iframe src="{page.name}" style="border:0;width:{width}px;height:90vh">')
    call(f"{session}/url", {"url": frame.as_uri()})
    call(f"{session}/frame", {"id": 0})
    facts: dict[str, Any] = call(f"{session}/execute/sync", {"script": FACTS, "args": []})
    call(f"{session}/frame", {"id": None})
    if picture:
        grow = f"document.querySelector('iframe').style.height = '{facts['height']}px'"
        call(f"{session}/execute/sync", {"script": grow, "args": []})
        picture.write_bytes(base64.b64decode(call(f"{session}/moz/screenshot/full", method="GET")))
    return facts


def fill(report: dict[str, Any]) -> None:
    """Makes it the report of a large mixture of experts, with markup wherever there is text."""
    rng, layer = random.Random(0), report["layers"][0]
    kinds = [f"self_attn.{name}_proj" for name in "qkvo"]
    kinds += [f"mlp.experts.{expert}.{name}_proj" for expert in range(128) for name in ("up", "gate", "down")]
    report["layers"] = [
        layer | {"name": f"model.layers.{block}.{kind}.weight", "relative_error": rng.uniform(1, 9) * (block + 4) / 9e3}
        for block in range(BLOCKS)
        for kind in kinds
    ]
    report["curves"] = [
        {"name": f"block {block}", "points": [[x, (block + 2) / 900 * (1 + math.exp(-x))] for x in range(5)]}
        for block in range(BLOCKS)
    ] + [{"name": "distillation", "points": [[x * 4e5, 0.2 + 0.3 / (1 + x / 5)] for x in range(60)]}]
    report["completions"] = [{"prompt": "Once upon a time", "dense": "there was a cat.\nIt slept.", "pruned": HOSTILE}]
    report["fallbacks"] = [{"subject": subject, "message": HOSTILE} for subject in ["COLLAPSE", *kinds[:40]]]
    report["verdict"] |= {"grade": "collapsed", "summary": f"This model has collapsed. {HOSTILE}", "command": HOSTILE}
    report["command"] += f" --include '{HOSTILE}'"


def make_pages(program: Path, folder: Path) -> None:
    """`plain` is the built-in job's result, and `full` one with every part of the page."""
    subprocess.run([program, "-q", "--samples", "8", "--effort", "fast", "--output", "plain"], cwd=folder, check=True)
    report = json.loads((folder / "plain/report.json").read_text())
    fill(report)
    # `convert` writes the page anew, for a model that has the report's layers.
    header = {
        layer["name"]: {"dtype": "F32", "shape": [1], "data_offsets": [4 * number, 4 * number + 4]}
        for number, layer in enumerate(report["layers"])
    }
    encoded = json.dumps(header).encode()
    (folder / "large").mkdir()
    (folder / "large/model.safetensors").write_bytes(
        len(encoded).to_bytes(8, "little") + encoded + bytes(4 * len(header))
    )
    (folder / "large/report.json").write_text(json.dumps(report))
    subprocess.run([program, "-q", "convert", "large", "full", "--format", "hf"], cwd=folder, check=True)


def check(facts: dict[str, Any], report: dict[str, Any], blocks: int) -> None:
    has_curves, has_completions = bool(report["curves"]), bool(report["completions"])
    shown = {"tuning": has_curves, "distillation": has_curves, "completions": has_completions}
    assert facts["sections"] == [name for name in SECTIONS.split() if shown.get(name, True)], facts
    assert facts["cells"] == 7 * blocks and facts["colours"] > 10 and facts["curves"] == len(report["curves"]), facts
    assert facts["said"] == [each[key] for each in report["completions"] for key in ("prompt", "dense", "pruned")]
    assert facts["commands"] == [report["verdict"]["command"], report["command"]], facts


def compare(program: Path, folder: Path) -> dict[str, Any]:
    """Writes `compare.html`, with markup in a prompt, a model's name and a task's, and gives its figures."""
    name = "<i>" + "w" * 40
    subprocess.run([program, "-q", "quantize", "--samples", "8", "--output", name], cwd=folder, check=True)
    (folder / "prompts.txt").write_text(f"Once upon a time\n{HOSTILE[:68]}\n")
    (folder / "<b>task.txt").write_text("Once upon a time\nThere was a cat\n")
    flags = ["--prompts", "prompts.txt", "--tasks", "<b>task.txt", "--output", "compare.html", "--json"]
    command: list[str | Path] = [program, "-q", "compare", BUILT_IN, "plain", name, *flags]
    found: dict[str, Any] = json.loads(subprocess.check_output(command, cwd=folder))
    return found


def check_comparison(facts: dict[str, Any], found: dict[str, Any]) -> None:
    assert facts["sections"] == ["figures", "plot", "verdicts", "answers"] and facts["dots"] == 3, facts
    answers = zip(found["prompts"], *(model["answers"] for model in found["models"]), strict=True)
    assert facts["said"] == [text for row in answers for text in row], facts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program", type=Path, help="a built tb-prune")
    parser.add_argument("--screenshots", type=Path, metavar="FOLDER")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        make_pages(arguments.program.resolve(), folder)
        comparison = compare(arguments.program.resolve(), folder)
        for scheme in ["light", "dark"]:
            with firefox(scheme == "dark") as session:
                for name, width in itertools.product(["plain", "full", "compare"], [360, 1280]):
                    picture = arguments.screenshots and arguments.screenshots / f"{name}-{scheme}-{width}.png"
                    page = folder / ("compare.html" if name == "compare" else f"{name}/report.html")
                    facts = look(session, page, width, picture)
                    assert facts["width"] == width and facts["foreign"] == 0 and facts["overflow"] == 0, facts
                    assert (facts["page"] < 0.5) == (scheme == "dark") and abs(facts["page"] - facts["ink"]) > 0.7
                    if name == "compare":
                        check_comparison(facts, comparison)
                    else:
                        check(facts, json.loads(page.with_suffix(".json").read_text()), BLOCKS if name == "full" else 4)
                    print(f"ok: {name}, {scheme}, {width} px")


if __name__ == "__main__":
    main()
