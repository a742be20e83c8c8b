"""Renders blocks as one HTML file that needs no network."""

import re
from collections.abc import Mapping, Sequence

from jinja2 import ChoiceLoader, Environment, PackageLoader, StrictUndefined, Template
from markupsafe import Markup
from pygments.lexers import PythonLexer
from pygments.token import Comment, Keyword, String

from glassbox.records.experiment import ExperimentRecord
from glassbox.records.primitives import AttentionRecord
from glassbox.records.verification import VerificationRecord
from glassbox.report.blocks import Block
from glassbox.report.plots import specification

_STYLES = {String.Doc: "remark", Comment: "remark", String: "string", Keyword: "keyword"}
_WORD = re.compile(r"(\w+(?:[.:/]\w+)*)")


def template(package: str, name: str) -> Template:
    """Load a package's template, which may build on the report's."""
    loader = ChoiceLoader([PackageLoader(package), PackageLoader("glassbox.report")])
    return Environment(loader=loader, autoescape=True, undefined=StrictUndefined, trim_blocks=True).get_template(name)


def to_html(blocks: Sequence[Block], records: Mapping[str, ExperimentRecord | VerificationRecord], diagram: str) -> str:
    import vl_convert

    charts = {block.id: specification(records[block.id]) for block in blocks if block.kind == "plot"}
    patterns = {
        id: record.patterns.dump()
        for id, record in records.items()
        if isinstance(record, AttentionRecord) and record.patterns
    }
    vega = vl_convert.javascript_bundle("window.vegaEmbed = vegaEmbed;") if charts else ""
    return template("glassbox.report", "report.html").render(
        blocks=blocks,
        charts=charts,
        patterns=patterns,
        diagram=Markup(diagram),
        vega=Markup(vega.replace("</script", "<\\/script")),
        highlighted=_highlighted,
    )


def _highlighted(code: Block) -> Markup:
    """Highlight a program, with a link from each step, site and experiment that it names."""
    parts = []
    for kind, text in PythonLexer().get_tokens(code.text):
        words = (
            Markup('<a href="#{}">{}</a>').format(code.links[word], word) if word in code.links else word
            for word in _WORD.split(text)
        )
        style = next((style for parent, style in _STYLES.items() if kind in parent), None)
        linked = text if style == "string" or text[:1].isdigit() else Markup().join(words)
        parts.append(Markup('<span class="{}">{}</span>').format(style, linked) if style else linked)
    return Markup().join(parts)
