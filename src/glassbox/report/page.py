"""Blocks as one HTML file that needs no network."""

from collections.abc import Mapping, Sequence

import vl_convert
from jinja2 import Environment, PackageLoader, StrictUndefined

from glassbox.core.schema import Json
from glassbox.report.contents import Block


def to_html(blocks: Sequence[Block], charts: Mapping[str, Json]) -> str:
    """`charts` holds the specification of each plot, by its entry's id."""
    environment = Environment(
        loader=PackageLoader("glassbox.report"), autoescape=True, undefined=StrictUndefined, trim_blocks=True
    )
    script = (
        vl_convert.javascript_bundle("window.vegaEmbed = vegaEmbed;").replace("</script", "<\\/script")
        if charts
        else ""
    )
    return environment.get_template("report.html").render(blocks=blocks, charts=charts, script=script)
