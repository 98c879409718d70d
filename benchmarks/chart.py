"""Draws docs/performance.svg from a table of docs/performance.md, so that the two agree."""

import re
from pathlib import Path

DOCS = Path(__file__).parents[1] / "docs"
MODELS = ("Llama-3.1-8B", "Qwen3-0.6B")
WORKLOADS = ("single", "batch", "prefix", "prefill")
COLOURS = {"Sapwood": "#2e7d32", "vLLM": "#78909c", "mini-sglang": "#c3ccd1"}
PANEL_WIDTH, BAR_HEIGHT, LONGEST_BAR = 420, 15, 280


def read_seconds(page: str, model: str) -> dict[str, list[float]]:
    """By engine, for each workload. An engine with several rows gets its best of them."""
    rows = re.findall(rf"(?m)^\| {re.escape(model)} \|.*(?:\n\| \|.*)*", page)[0].splitlines()
    seconds = {engine: [float("inf")] * len(WORKLOADS) for engine in COLOURS}
    for _, name, *cells in (row.strip("|").split("|") for row in rows):
        if times := seconds.get(re.split("[ ,]", name.strip(" *"))[0]):
            for index, cell in enumerate(cells[: len(WORKLOADS)]):
                times[index] = min(times[index], float(cell.strip(" *") or "inf"))
    return seconds


def text(x: float, y: float, words: str, style: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" {style}>{words}</text>'


def bar(x: float, y: float, width: float, colour: str) -> str:
    return f'<rect x="{x}" y="{y}" width="{width:.0f}" height="{BAR_HEIGHT - 2}" fill="{colour}"/>'


def panel(left: int, model: str, seconds: dict[str, list[float]]) -> list[str]:
    parts = [text(left + 70, 24, f"{model}: seconds, shorter is better", 'font-weight="bold"')]
    for index, workload in enumerate(WORKLOADS):
        top = 40 + index * 4 * BAR_HEIGHT
        slowest = max(times[index] for times in seconds.values())
        parts.append(text(left + 62, top + 26, workload, 'text-anchor="end"'))
        for row, (engine, times) in enumerate(seconds.items()):
            y, width = top + row * BAR_HEIGHT, LONGEST_BAR * times[index] / slowest
            parts.append(bar(left + 70, y, width, COLOURS[engine]))
            parts.append(text(left + 75 + width, y + 11, f"{times[index]:g}"))
    return parts


def main() -> None:
    page = (DOCS / "performance.md").read_text()
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {2 * PANEL_WIDTH} 305" '
        'font-family="sans-serif" font-size="12">',
        '<rect width="100%" height="100%" fill="white"/>',
    ]
    for index, model in enumerate(MODELS):
        parts += panel(index * PANEL_WIDTH, model, read_seconds(page, model))
    for index, (engine, colour) in enumerate(COLOURS.items()):
        parts += [bar(70 + 110 * index, 282, 13, colour), text(88 + 110 * index, 293, engine)]
    (DOCS / "performance.svg").write_text("\n".join([*parts, "</svg>\n"]))


if __name__ == "__main__":
    main()
