"""MkDocs hooks, so that the same Markdown reads well in the repository and on the site."""

import html
import re
from pathlib import Path
from typing import Any

from latex2mathml.converter import convert
from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files
from mkdocs.structure.pages import Page

ROOT = Path(__file__).parent.parent
FORMULA = re.compile(r'<(span|div) class="arithmatex">\\[(\[](.*?)\\[)\]]</\1>', re.DOTALL)


def on_files(files: Files, config: MkDocsConfig) -> Files:
    """Give each example script a page, and offer each notebook as a download."""
    for path in sorted(ROOT.glob("examples/**/*.py")):
        name = path.relative_to(ROOT).as_posix()
        page = f"# {name}\n\n````python\n{path.read_text('utf-8')}````\n"
        files.append(File.generated(config, f"{name}.md", content=page))
    for path in ROOT.glob("examples/*.ipynb"):
        files.append(File.generated(config, f"examples/{path.name}", abs_src_path=str(path)))
    return files


def on_page_markdown(markdown: str, page: Page, **_: Any) -> str:
    """Show the README as the front page, and point links that leave `docs/` at the site's pages."""
    if page.file.src_uri == "index.md":
        markdown = (ROOT / "README.md").read_text("utf-8").replace("](docs/", "](")
    markdown = markdown.replace("](../examples/", "](examples/")
    markdown = markdown.replace("](../README.md", "](index.md")
    return re.sub(r"\]\((examples/[^)]+\.py)\)", r"](\1.md)", markdown)


def on_page_content(content: str, **_: Any) -> str:
    """Turn formulas into MathML, which browsers draw with no script and no network."""

    def mathml(match: re.Match[str]) -> str:
        return convert(html.unescape(match[2]), display="block" if match[1] == "div" else "inline")

    return FORMULA.sub(mathml, content)
