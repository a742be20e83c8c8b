"""Exposes the atlas as an MCP resource, except in a blind run."""

import json
from urllib.parse import parse_qsl

import mcp_types as types
from mcp.shared.exceptions import MCPError

from glassbox.atlas import index
from glassbox.core.errors import GlassboxError
from glassbox.core.schema import parse
from glassbox.notebook.folder import home_folder
from glassbox.tools.confinement import confinement

_URI, _TYPE = "glassbox://atlas", "application/json"
_ABOUT = "Circuits that the built-in scientist has found, by behavior and model, with their verdicts."
_BRIEF = {
    "behavior",
    "area",
    "model",
    "backend",
    "verdict",
    "explains",
    "steps",
    "mechanism",
    "circuit",
    "investigation",
}


async def list_resources(context: object, params: object) -> types.ListResourcesResult:
    atlas = types.Resource(name="atlas", uri=_URI, description=_ABOUT, mime_type=_TYPE)
    return types.ListResourcesResult(resources=[] if confinement() else [atlas])


async def list_templates(context: object, params: object) -> types.ListResourceTemplatesResult:
    uri = f"{_URI}{{?{','.join(index.Query.model_fields)}}}"
    search = types.ResourceTemplate(name="atlas-search", uri_template=uri, description=_ABOUT, mime_type=_TYPE)
    return types.ListResourceTemplatesResult(resource_templates=[] if confinement() else [search])


async def read_resource(context: object, params: types.ReadResourceRequestParams) -> types.ReadResourceResult:
    uri, _, query = params.uri.partition("?")
    try:
        if uri != _URI:
            raise GlassboxError("not_found", f"Unknown resource '{uri}'. The only one is {_URI}.")
        entries = index.read(home_folder() / index.INDEX)
        matching = index.search(entries, parse(index.Query, dict(parse_qsl(query)), _URI))
    except GlassboxError as error:
        raise MCPError(types.INVALID_PARAMS, error.message) from None
    text = json.dumps({"entries": [entry.model_dump(include=_BRIEF) for entry in matching]})
    return types.ReadResourceResult(contents=[types.TextResourceContents(uri=params.uri, text=text, mime_type=_TYPE)])
