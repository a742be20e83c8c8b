"""Serves the nine tools on the SDK's low-level server, since the high-level one ignores a misspelled argument."""

import base64
import json
from contextvars import ContextVar
from importlib.metadata import version
from pathlib import Path
from typing import Any

import anyio
import anyio.from_thread
import anyio.to_thread
import mcp_types as types
from mcp.server import ServerRequestContext
from mcp.server.lowlevel import Server
from mcp.server.stdio import stdio_server
from mcp.shared.exceptions import MCPError

from glassbox.mcp import resources
from glassbox.notebook.folder import home_folder
from glassbox.scientist.protocol import PROMPT_ARGUMENTS, prompt_text
from glassbox.tools.call import call
from glassbox.tools.confinement import confinement
from glassbox.tools.lab import TOOLS, Lab

Context = ServerRequestContext[Any]
_READ_ONLY = ("list_models", "backend_capabilities", "get_plot", "notebook_read")
_HEARTBEAT_SECONDS = 10


class _Reporter:
    """Sends one request's progress. The protocol wants a number that only rises, so this counts messages."""

    def __init__(self, context: Context) -> None:
        self._context, self._count, self._message = context, 0, "starting"
        self._in_order = anyio.Lock()

    def __call__(self, label: str, done: float) -> None:
        anyio.from_thread.check_cancelled()
        self._message = f"{label}: {done:.0%}"
        anyio.from_thread.run(self._send)

    async def beat(self) -> None:
        """Repeat the last message through long steps. A client gives up on a call that stays silent."""
        while True:
            await anyio.sleep(_HEARTBEAT_SECONDS)
            await self._send()

    async def _send(self) -> None:
        async with self._in_order:
            self._count += 1
            await self._context.session.report_progress(self._count, None, self._message)


def server(lab: Lab, reporter: ContextVar[_Reporter]) -> Server[Any]:
    async def list_tools(context: Context, params: object) -> types.ListToolsResult:
        return types.ListToolsResult(
            tools=[
                types.Tool(
                    name=tool.name,
                    description=tool.description,
                    input_schema=tool.schema,
                    annotations=types.ToolAnnotations(read_only_hint=tool.name in _READ_ONLY, destructive_hint=False),
                )
                for tool in TOOLS.values()
            ]
        )

    async def call_tool(context: Context, params: types.CallToolRequestParams) -> types.CallToolResult:
        reporter.set(_Reporter(context))
        async with anyio.create_task_group() as beside:
            beside.start_soon(reporter.get().beat)
            reply = await anyio.to_thread.run_sync(call, lab, params.name, params.arguments or {}, True)
            beside.cancel_scope.cancel()
        # Text and no structured content: given both, some clients drop the text and others the image.
        text = json.dumps(reply, ensure_ascii=False, separators=(",", ":"), allow_nan=False)
        text = text.encode(errors="backslashreplace").decode()  # Half a character would end the server.
        content: list[types.ContentBlock] = [types.TextContent(text=text)]
        if params.name == "get_plot" and reply.get("path", "").endswith(".png"):
            only = confinement()
            path = home_folder() / only / reply["path"] if only else Path(reply["path"])
            image = base64.b64encode(path.read_bytes()).decode()
            content.append(types.ImageContent(data=image, mime_type="image/png"))
        return types.CallToolResult(content=content, is_error="error" in reply)

    async def list_prompts(context: Context, params: object) -> types.ListPromptsResult:
        arguments = [types.PromptArgument(name=name, description=about) for name, about in PROMPT_ARGUMENTS.items()]
        about = "Find the algorithm behind a model's behavior, and have the lab verify it."
        return types.ListPromptsResult(
            prompts=[types.Prompt(name="investigate", description=about, arguments=arguments)]
        )

    async def get_prompt(context: Context, params: types.GetPromptRequestParams) -> types.GetPromptResult:
        if params.name != "investigate":
            raise MCPError(types.INVALID_PARAMS, f"Unknown prompt '{params.name}'. The only one is investigate.")
        text = types.TextContent(text=prompt_text(params.arguments or {}))
        return types.GetPromptResult(messages=[types.PromptMessage(role="user", content=text)])

    return Server(
        "glassbox",
        version=version("glassbox-lab"),
        instructions="An interpretability lab. Call backend_capabilities, then load_model, then run a baseline.",
        on_list_tools=list_tools,
        on_call_tool=call_tool,
        on_list_prompts=list_prompts,
        on_get_prompt=get_prompt,
        on_list_resources=resources.list_resources,
        on_list_resource_templates=resources.list_templates,
        on_read_resource=resources.read_resource,
    )


async def serve() -> None:
    reporter: ContextVar[_Reporter] = ContextVar("reporter")
    with Lab(progress=lambda label, done: reporter.get()(label, done)) as lab:
        served = server(lab, reporter)
        async with stdio_server() as (reader, writer):
            await served.run(reader, writer, served.create_initialization_options())
