"""report.html: a report as one file, with its figures inside."""

import base64
import html
from pathlib import Path
from urllib.parse import unquote

from . import evaluate

PAGES = "report.md", "report.html"
# The browser is told to run no script and to fetch nothing, whatever the page may hold.
POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
STYLE_SHEET = """
body { max-width: 56rem; margin: 0 auto; padding: 1.5rem 1rem 4rem; color: #1c2128;
       background: white; font: 1rem/1.55 system-ui, sans-serif; overflow-wrap: break-word }
h1 { font-size: 1.7rem; line-height: 1.25 }
h2 { font-size: 1.25rem; margin-top: 2.2rem; padding-top: 1rem; border-top: 1px solid #d0d7de }
img { max-width: 100% }
table { display: block; overflow-x: auto; border-collapse: collapse; margin: 1rem 0;
        font-size: 0.9rem; font-variant-numeric: tabular-nums }
th, td { padding: 0.3rem 0.7rem; text-align: left; border-bottom: 1px solid #d0d7de }
th { background: #f3f5f7; vertical-align: bottom }
code { font-size: 0.875em }
pre { padding: 0.8rem; background: #f3f5f7; white-space: pre-wrap }
@media screen and (max-width: 40rem) { td + td { white-space: nowrap } }
@media print {
  body { max-width: none; padding: 0; font-size: 10pt }
  table { display: table; font-size: 8pt }
  th, td { padding: 0.2rem 0.4rem }
  img { max-height: 10cm }
  h2, p:not(:has(img)):has(+ p > img) { break-after: avoid }
  p, tr, pre { break-inside: avoid }
}
"""
TEMPLATE = """<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="{policy}">
<title>{title}</title>
<style>{style_sheet}</style>
</head>
<body>
{body}</body>
</html>
"""


def to_html(markdown: str, folder: Path) -> str:
    """A page that begins with its title. Its figures are PNG files in `folder`."""
    from markdown_it import MarkdownIt

    parser = MarkdownIt("commonmark", {"html": False}).enable("table")
    blocks = parser.parse(markdown)
    for block in blocks:
        for token in block.children or []:
            if token.type == "image":
                picture = (folder / unquote(str(token.attrs["src"]))).read_bytes()
                token.attrs["src"] = f"data:image/png;base64,{base64.b64encode(picture).decode()}"
    title = "".join(token.content for token in blocks[1].children or [])
    body = parser.renderer.render(blocks, parser.options, {})
    return TEMPLATE.format(
        policy=POLICY, title=html.escape(title), style_sheet=STYLE_SHEET, body=body
    )


def write_page(outputs: evaluate.Outputs, markdown: str) -> None:
    outputs.write_text("report.html", to_html(markdown, outputs.folder))


def write_pages(outputs: evaluate.Outputs, paragraphs: list[str]) -> None:
    markdown = "\n\n".join(paragraphs) + "\n"
    outputs.write_text("report.md", markdown)
    write_page(outputs, markdown)
