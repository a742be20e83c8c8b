"""Renders blocks as one HTML file that needs no network."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cache
from importlib.metadata import version

from jinja2 import ChoiceLoader, Environment, PackageLoader, StrictUndefined, Template
from markupsafe import Markup
from pygments.lexers import PythonLexer
from pygments.token import Comment, Keyword, String

from glassbox.core.errors import GlassboxError
from glassbox.core.schema import Json
from glassbox.core.text import harmless
from glassbox.notebook.folder import write_whole
from glassbox.records.experiment import ExperimentRecord
from glassbox.records.one_prompt import AttributionGraphRecord
from glassbox.records.primitives import AttentionRecord
from glassbox.records.verification import VerificationRecord
from glassbox.report.blocks import Block, Item
from glassbox.report.plots import specification

_STYLES = {String.Doc: "remark", Comment: "remark", String: "string", Keyword: "keyword"}
_WORD = re.compile(r"(\w+(?:[.:/]\w+)*)")


def template(package: str, name: str) -> Template:
    """Load a package's template, which may build on the report's."""
    loader = ChoiceLoader([PackageLoader(package), PackageLoader("glassbox.report")])
    return Environment(loader=loader, autoescape=True, undefined=StrictUndefined, trim_blocks=True).get_template(name)


def to_html(
    blocks: Sequence[Block], records: Mapping[str, ExperimentRecord | VerificationRecord], diagrams: Mapping[str, str]
) -> str:
    charts = {block.id: specification(records[block.id]) for block in blocks if block.kind == "plot"}
    patterns = {
        id: record.patterns.dump()
        for id, record in records.items()
        if isinstance(record, AttentionRecord) and record.patterns
    }
    graphs = {id: _explorable(record) for id, record in records.items() if isinstance(record, AttributionGraphRecord)}
    page = template("glassbox.report", "report.html").render(
        blocks=blocks,
        charts=charts,
        patterns=patterns,
        graphs=graphs,
        diagrams={id: Markup(diagram) for id, diagram in diagrams.items()},
        vega=_vega() if charts else "",
        highlighted=_highlighted,
    )
    return harmless(page)


@cache
def _vega() -> Markup:
    """Return the script that draws the charts. Bundling it takes seconds, so it is kept beside the Hub's cache."""
    from huggingface_hub import cached_assets_path

    name = f"vega-{version('vl-convert-python')}.js"
    with suppress(OSError, ValueError):
        return Markup((cached_assets_path("glassbox", subfolder="scripts") / name).read_text("utf-8"))
    import vl_convert

    script = vl_convert.javascript_bundle("window.vegaEmbed = vegaEmbed;").replace("</script", "<\\/script")
    with suppress(OSError, GlassboxError):  # The cache may be read-only.
        write_whole(cached_assets_path("glassbox", subfolder="scripts") / name, script.encode())
    return Markup(script)


def _explorable(record: AttributionGraphRecord) -> Json:
    groups = [group.dump() | {"is_borne_out": group.is_borne_out} for group in record.graph.groups]
    return record.graph.dump() | {"groups": groups, "answer": record.summary.answer}


def _link(item: Item) -> Markup:
    if not item.link:
        return Markup('<span data-keys="{}">{}</span>').format(" ".join(item.keys), item.text)
    return Markup('<a href="#{}" data-keys="{}">{}</a>').format(item.link, " ".join(item.keys), item.text)


def _highlighted(code: Block) -> Markup:
    """Highlight a program, with a link from each step and experiment that it names."""
    parts = []
    for kind, text in PythonLexer().get_tokens(code.text):
        words = (_link(code.links[word]) if word in code.links else word for word in _WORD.split(text))
        style = next((style for parent, style in _STYLES.items() if kind in parent), None)
        linked = text if style == "string" or text[:1].isdigit() else Markup().join(words)
        parts.append(Markup('<span class="{}">{}</span>').format(style, linked) if style else linked)
    return Markup().join(parts)
