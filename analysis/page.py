"""The report's HTML: its style, and the few elements that it is made of."""

import base64
import html
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ..errors import printable

POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"  # the page may load and run nothing
STYLE = """
:root { color-scheme: light dark; --faint: #555; --rule: #ddd; --quote: #ffe28a; --good: #0a6b2d; --bad: #b3261e }
@media screen and (prefers-color-scheme: dark) {
  :root { --faint: #b5b5b5; --rule: #444; --quote: #6b5500; --good: #7fdc9b; --bad: #ff9c94 }
  img, .key i { filter: invert(1) hue-rotate(180deg) }
}
body { font: 15px/1.45 system-ui, sans-serif; max-width: 1060px; margin: 2em auto; padding: 0 1em }
body { overflow-wrap: anywhere }
h1 { font-size: 1.5em } h2 { font-size: 1.2em; margin: 2em 0 0 } h3 { font-size: 1em; margin: 1em 0 .4em }
h2, h3, h2 + p, .key { break-after: avoid } p, summary, figcaption { color: var(--faint) } p { margin: .3em 0 .7em }
p.result { color: inherit; font-size: 1.2em } summary { cursor: pointer }
.grid { display: grid; gap: .8em; grid-template-columns: repeat(auto-fit, minmax(min(230px, 100%), 1fr)) }
figure { margin: 0; max-width: 440px; break-inside: avoid } img { width: 100% } figcaption { font-size: 13px }
.key { font-size: 13px } .key span { display: inline-block; margin-right: 1.2em }
.key i { vertical-align: middle }
.card { border: 1px solid var(--rule); border-radius: 6px; padding: .5em .8em; break-inside: avoid }
.card h3 { margin-top: 0 } .card p { margin: .1em 0 .4em 1.2em; font-size: 13px }
.log { white-space: pre-wrap; font: 13px/1.45 ui-monospace, monospace }
mark { background: var(--quote); color: inherit; text-decoration: underline; print-color-adjust: exact }
.good { color: var(--good) } .bad { color: var(--bad) }
.table { overflow-x: auto } table { border-collapse: collapse; margin: .5em 0; font-variant-numeric: tabular-nums }
th, td { text-align: left; vertical-align: top; padding: .2em 1em .2em 0; border-bottom: 1px solid var(--rule) }
th, td + td { overflow-wrap: normal } td:first-child { min-width: 6em }
@media (max-width: 600px), print { table { font-size: 13px } th, td { padding-right: .5em } }
@media print { body { margin: 0 } .table { overflow: visible } th, td + td { overflow-wrap: anywhere } }
"""


class Chart(NamedTuple):
    """Each panel is a picture of its own, so that a narrow page stacks them and does not shrink them."""

    panels: dict[str, bytes]  # SVG, by title
    key: dict[str, tuple[str, str]]  # each line's colour and CSS border style


def text(value: object) -> str:
    """All that a model or a user wrote goes through here."""
    return html.escape(printable(str(value), keep="\n"))


def table(head: Sequence[object], rows: Iterable[Sequence[str]]) -> str:
    """The rows are HTML already."""
    titles = "".join(f"<th>{text(x)}</th>" for x in head)
    body = "".join("<tr>" + "".join(f"<td>{x}</td>" for x in row) + "</tr>" for row in rows)
    return f'<div class="table"><table><tr>{titles}</tr>{body}</table></div>'


def grid(cells: Iterable[str]) -> str:
    return f'<div class="grid">{"".join(cells)}</div>'


def section(title: str, *notes: str) -> str:
    return f"<h2>{text(title)}</h2><p>{text(' '.join(filter(None, notes)))}</p>"


def folded(title: str, content: str) -> str:
    return f"<details><summary>{text(title)}</summary>{content}</details>"


def drawn(chart: Chart, title: str, *notes: str) -> str:
    """A chart's section, or nothing if there was nothing to draw."""
    figures = []
    for name, svg in chart.panels.items():
        image = f'<img alt="{text(title)}" src="data:image/svg+xml;base64,{base64.b64encode(svg).decode()}">'
        figures.append(f"<figure><figcaption>{text(name)}</figcaption>{image}</figure>")
    key = ""
    for label, (colour, dashes) in chart.key.items():  # styled in place, since a notebook has no STYLE
        line = f'<i style="display: inline-block; width: 1.8em; border-top: 2px {dashes} {colour}"></i>'
        key += f"<span>{line} {text(label)} </span>"
    return f'{section(title, *notes)}<p class="key">{key}</p>{grid(figures)}' if figures else ""


def whole(title: str, content: str) -> str:
    return (
        '<!doctype html><html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">'
        f'<meta http-equiv="Content-Security-Policy" content="{POLICY}">'
        f"<title>{text(title)}</title><style>{STYLE}</style><h1>{text(title)}</h1>{content}</html>"
    )
