"""The shapes that the benchmarks' plots are made of. Positions are in pixels from the top left."""

from collections.abc import Iterable


def document(width: int, height: int, shapes: Iterable[str]) -> str:
    opening = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
        f'viewBox="0 0 {width} {height}" font-family="sans-serif" font-size="12">'
    )
    return "\n".join([opening, rectangle(0, 0, width, height, "white"), *shapes, "</svg>\n"])


def text(x: float, baseline: float, words: str, anchor: str = "start") -> str:
    return f'<text x="{x}" y="{baseline}" text-anchor="{anchor}">{words}</text>'


def rectangle(left: float, top: float, width: float, height: float, colour: str) -> str:
    return f'<rect x="{left}" y="{top}" width="{width}" height="{height}" fill="{colour}"/>'


def line(x1: float, y1: float, x2: float, y2: float, colour: str) -> str:
    return f'<line x1="{x1}" y1="{y1}" x2="{x2}" y2="{y2}" stroke="{colour}"/>'


def dot(x: float, y: float, colour: str) -> str:
    return f'<circle cx="{x}" cy="{y}" r="3" fill="{colour}"/>'
