"""Draws the README's chart: bars on linear scales, on a background of its own, which suits any page."""

from collections.abc import Iterator
from html import escape
from typing import Any

WIDTH, MARGIN, NAMES, LONGEST_BAR, ROW = 760, 24, 170, 450, 28
STYLE = """
text { font: 14px system-ui, -apple-system, 'Segoe UI', Helvetica, Arial, sans-serif; fill: #1f2328 }
.heading { font-size: 16px; font-weight: 600 }
.note { font-size: 12px; fill: #59636e }
.card { fill: #ffffff; stroke: #d1d9e0 }
.ours { fill: #0969da }
.peer { fill: #818b98 }
@media (prefers-color-scheme: dark) {
  text { fill: #f0f6fc }
  .note { fill: #9198a1 }
  .card { fill: #0d1117; stroke: #3d444d }
  .ours { fill: #4493f8 }
}
"""
PANELS = [
    ("Sandboxes placed a second", "more is better", "placed_per_s", ""),
    ("Time to place one under that load, p99", "less is better", "loaded_p99_ms", " ms"),
]


def bars(top: int, values: dict[str, float], unit: str) -> Iterator[str]:
    for row, (name, value) in enumerate(values.items()):
        y, x = top + row * ROW, MARGIN + NAMES
        length = max(1.0, LONGEST_BAR * value / max(values.values()))
        kind = "ours" if name.startswith("sandfleet") else "peer"
        figure = f"{value:,.0f}" if value >= 10 else f"{value:.1f}"
        yield f'<text x="{x - 10}" y="{y + 15}" text-anchor="end">{escape(name)}</text>'
        yield f'<rect class="{kind}" x="{x}" y="{y}" width="{length:.1f}" height="20"/>'
        yield f'<text x="{x + length + 8:.1f}" y="{y + 15}">{figure}{unit}</text>'


def draw(systems: dict[str, Any], notes: list[str]) -> str:
    """`systems` has the figures of each by name."""
    shapes, y = [], MARGIN
    for heading, sense, key, unit in PANELS:
        shapes.append(
            f'<text class="heading" x="{MARGIN}" y="{y + 14}">{heading}'
            f'<tspan class="note" dx="10" font-weight="400">{sense}</tspan></text>'
        )
        shapes += bars(y + 30, {name: figures[key] for name, figures in systems.items()}, unit)
        y += 30 + ROW * len(systems) + 16
    for note in notes:
        shapes.append(f'<text class="note" x="{MARGIN}" y="{y + 6}">{escape(note)}</text>')
        y += 18
    height = y + 8
    rates = ", ".join(f"{name} {figures['placed_per_s']:,}" for name, figures in systems.items())
    size = f'width="{WIDTH}" height="{height}" viewBox="0 0 {WIDTH} {height}"'
    lines = [
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} role="img">',
        f"<title>Sandboxes placed a second: {escape(rates)}</title>",
        f"<style>{STYLE}</style>",
        f'<rect class="card" x="0.5" y="0.5" width="{WIDTH - 1}" height="{height - 1}" rx="6"/>',
        *shapes,
        "</svg>",
    ]
    return "\n".join(lines) + "\n"
