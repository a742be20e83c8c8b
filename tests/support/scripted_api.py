"""A stand-in for Anthropic's Messages API, on loopback. It plays a script, and keeps the requests."""

import json
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

LIMIT = "the usage limit"


def events(step, number):
    """A step is a tool's name with its arguments, or the closing text."""
    if isinstance(step, str):
        block, delta, stop = {"type": "text", "text": ""}, {"type": "text_delta", "text": step}, "end_turn"
    else:
        block = {"type": "tool_use", "id": f"toolu_{number}", "name": step[0], "input": {}}
        delta, stop = {"type": "input_json_delta", "partial_json": json.dumps(step[1])}, "tool_use"
    usage = {"input_tokens": 1, "output_tokens": 1}
    message = {"id": f"msg_{number}", "type": "message", "role": "assistant", "model": "scripted", "content": []}
    return [
        {"type": "message_start", "message": message | {"usage": usage}},
        {"type": "content_block_start", "index": 0, "content_block": block},
        {"type": "content_block_delta", "index": 0, "delta": delta},
        {"type": "content_block_stop", "index": 0},
        {"type": "message_delta", "delta": {"stop_reason": stop}, "usage": usage},
        {"type": "message_stop"},
    ]


@contextmanager
def scripted(steps):
    """Yields the address, and the list of (headers, body) of the requests that offered tools."""
    heard, left = [], list(steps)

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body, step = json.loads(self.rfile.read(int(self.headers["content-length"]))), "Done."
            if body.get("tools") and "count_tokens" not in self.path:
                heard.append((dict(self.headers), body))
                step = left.pop(0) if left else step
            if step is LIMIT:
                limit = {"status": "rejected", "reset": int(time.time()) + 3, "representative-claim": "five_hour"}
                headers = {f"anthropic-ratelimit-unified-{name}": value for name, value in limit.items()}
                error = {"type": "error", "error": {"type": "rate_limit_error", "message": "The limit is reached."}}
                return self.answer(429, headers | {"x-should-retry": "false"}, json.dumps(error))
            stream = "".join(f"event: {e['type']}\ndata: {json.dumps(e)}\n\n" for e in events(step, len(heard)))
            return self.answer(200, {"content-type": "text/event-stream"}, stream)

        def answer(self, status, headers, text):
            self.send_response(status)
            for name, value in {"content-type": "application/json", **headers}.items():
                self.send_header(name, str(value))
            self.end_headers()
            self.wfile.write(text.encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", heard
        server.shutdown()
