import gc

gc.disable()  # Importing the SDK builds hundreds of schemas, and the collector would go over them again and again.
import anyio  # noqa: E402

from glassbox.mcp.server import serve  # noqa: E402

gc.freeze()
gc.enable()
anyio.run(serve)
