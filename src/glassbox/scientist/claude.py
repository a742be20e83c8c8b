"""Runs Claude Code as the scientist, headless and blind, on the user's subscription.

It gets the `/investigate` text, the question and the nine tools, confined to one investigation. It gets no file,
no web, and none of the user's own instructions, hooks or skills.
"""

import json
import os
import re
import shutil
import subprocess
import tempfile
import time
import uuid
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

from glassbox.core.errors import GlassboxError
from glassbox.core.progress import Say
from glassbox.core.schema import Json
from glassbox.scientist.builtin import expected_duration
from glassbox.scientist.protocol import SERVER, investigate_text
from glassbox.scientist.request import Case, Outcome, Request, close_case, open_case
from glassbox.tools.confinement import VARIABLE
from glassbox.tools.lab import Lab

_FLAGS = (
    *("--print", "--tools", "", "--setting-sources", "", "--disable-slash-commands", "--strict-mcp-config"),
    *("--allowedTools", "mcp__glassbox__*", "--permission-mode", "dontAsk"),
    *("--output-format", "stream-json", "--verbose"),
)
_SETTINGS = {
    "CLAUDE_CODE_DISABLE_CLAUDE_MDS": "1",
    "CLAUDE_CODE_DISABLE_AUTO_MEMORY": "1",
    "ENABLE_CLAUDEAI_MCP_SERVERS": "false",
    "ENABLE_TOOL_SEARCH": "false",
    "MCP_TOOL_TIMEOUT": str(24 * 3600 * 1000),
}
_BILLED = re.compile(r"ANTHROPIC_(API_KEY|AUTH_TOKEN)|CLAUDE_CODE_USE_(BEDROCK|VERTEX|FOUNDRY|MANTLE|ANTHROPIC_\w+)")
"""With any of these variables, another account would be charged in place of the subscription."""
_KEPT_SETTINGS = re.compile(r"(HTTPS?|NO)_PROXY|NODE_EXTRA_CA_CERTS|ANTHROPIC_(\w+_)?MODEL", re.IGNORECASE)
"""These variables of the user's settings tell Claude nothing, and it may not run without them."""
_TURNS_PER_EXPERIMENT = 6
_RESUMPTIONS = 8
_UNSTATED_WAIT = 900


@dataclass
class _Ending:
    failure: str | None = "it stopped without a result"
    resets_at: float | None = None
    """A usage limit that stopped it ends at this time."""
    needs_credits: bool = False
    ran_out_of_turns: bool = False


def run(lab: Lab, request: Request, say: Say = lambda line: None) -> Outcome:
    """Run a whole investigation, and write its report."""
    program = shutil.which("claude")
    if not program:
        raise GlassboxError(
            "unsupported",
            "Claude Code is not on the PATH. Install it and run claude once to sign in, or use --scientist builtin.",
        )
    _environment()  # A fault in it is refused before a model is loaded.
    case = open_case(lab, request, say, needs_rows=False)
    if case.opened:
        say(f"{expected_duration(*case.opened)} Claude's own time comes on top.")
    lab.close()  # The server loads the model for itself.
    home = Path(close_case(lab, case).report.report).resolve().parents[1]
    with tempfile.TemporaryDirectory() as empty:
        turns = str(_TURNS_PER_EXPERIMENT * (request.budget + 5))
        command = [program, *_FLAGS, "--mcp-config", _configuration(Path(empty), home, case), "--max-turns", turns]
        _converse(command, Path(empty), briefing(case), say)
    return close_case(lab, case)


def briefing(case: Case) -> str:
    rows = f"Its rows are the stored dataset '{case.dataset['name']}'." if case.dataset else "Write rows for it."
    return investigate_text(
        f"Continue the existing investigation '{case.investigation}', whose model and budget are set. Nobody can "
        f"answer questions, so work until the report is written.\n\nThe behavior: {case.question} {rows}"
    )


def _configuration(folder: Path, home: Path, case: Case) -> str:
    environment = {"GLASSBOX_HOME": str(home), VARIABLE: case.investigation}
    server = SERVER | {"env": environment}
    path = folder / "mcp.json"
    path.write_text(json.dumps({"mcpServers": {"glassbox": server}}), "utf-8")
    return str(path)


def _converse(command: list[str], folder: Path, prompt: str, say: Say) -> None:
    conversation = str(uuid.uuid4())
    ending = _turns([*command, "--session-id", conversation], folder, prompt, say)
    for _ in range(_RESUMPTIONS):
        if not (ending.failure and ending.resets_at) or ending.needs_credits:
            break
        say(f"The usage limit is reached. Going on at {time.strftime('%a %H:%M', time.localtime(ending.resets_at))}.")
        time.sleep(max(0, ending.resets_at - time.time()) + 1)
        ending = _turns([*command, "--resume", conversation], folder, "Go on from where you stopped.", say)
    if ending.ran_out_of_turns:
        say("Claude Code used up its turns before it had finished. The same command goes on from the notebook.")
    if ending.failure and ending.needs_credits:
        raise GlassboxError(
            "crashed",
            "Claude Code needs usage credits for this model, and waiting would not help. Add them, or choose another "
            "model with ANTHROPIC_MODEL. The same command goes on from the notebook.",
        )
    if ending.failure:
        raise GlassboxError(
            "crashed",
            f"Claude Code failed: {ending.failure[:300].rstrip('.')}. If you are not signed in, run claude. What has "
            "run is in the notebook, and the same command goes on from it.",
        )


def _environment() -> dict[str, str]:
    """Keep the user's model and proxy, although the rest of their settings is left out."""
    settings = _settings(Path(os.environ.get("CLAUDE_CONFIG_DIR") or Path.home() / ".claude") / "settings.json")
    _require_no_gateway(settings)
    kept = {name: str(value) for name, value in settings["env"].items() if _KEPT_SETTINGS.fullmatch(name)}
    model = {"ANTHROPIC_MODEL": str(settings["model"])} if settings.get("model") else {}
    inherited = {name: value for name, value in os.environ.items() if not _BILLED.fullmatch(name)}
    return model | inherited | kept | _SETTINGS


def _settings(path: Path) -> Json:
    try:
        settings = json.loads(path.read_bytes()) if path.exists() else {}
        return settings | {"env": dict(settings.get("env", {}))}
    except (OSError, ValueError, TypeError, AttributeError) as error:
        raise GlassboxError("bad_file", f"Cannot read Claude Code's settings '{path}': {error}. Fix them.") from None


def _require_no_gateway(of_user: Json) -> None:
    """Refuse an address that has a credential of its own. Without that, Claude Code would send it the user's login."""
    address = os.environ.get("ANTHROPIC_BASE_URL")
    if not address or urlsplit(address).hostname == "api.anthropic.com":
        return
    files = [of_user, *(_settings(Path(".claude", name)) for name in ("settings.json", "settings.local.json"))]
    variables = [item for each in (os.environ, *(settings["env"] for settings in files)) for item in each.items()]
    credentials = [name for name, value in variables if value and _BILLED.fullmatch(name)]
    credentials += ["apiKeyHelper" for settings in files if settings.get("apiKeyHelper")]
    if credentials:
        raise GlassboxError(
            "unsupported",
            f"ANTHROPIC_BASE_URL names a gateway. --scientist claude runs on your subscription and without "
            f"{credentials[0]}, so your login would be sent there. Unset ANTHROPIC_BASE_URL, or use /investigate "
            "inside Claude Code, which keeps your own setup.",
        )


def _turns(command: list[str], folder: Path, prompt: str, say: Say) -> _Ending:
    ending, pipe = _Ending(), subprocess.PIPE
    with subprocess.Popen(
        command, cwd=folder, env=_environment(), stdin=pipe, stdout=pipe, stderr=subprocess.STDOUT, encoding="utf-8"
    ) as process:
        assert process.stdin and process.stdout
        try:
            with process.stdin:
                process.stdin.write(prompt)
            for line in process.stdout:
                _on_event(line, ending, say)
        except BrokenPipeError:
            ending.failure = process.stdout.read().strip() or ending.failure
        finally:
            process.terminate()
    return ending


def _on_event(line: str, ending: _Ending, say: Say) -> None:
    try:
        event = dict(json.loads(line))
    except (ValueError, TypeError):
        ending.failure = ending.failure and (line.strip() or ending.failure)
        return
    match event:
        case {"type": "system", "subtype": "init", "mcp_servers": [{"status": "failed"}]}:
            raise GlassboxError("crashed", "The lab's server did not start. Run python -m glassbox.mcp to see why.")
        case {"type": "assistant", "message": {"content": list(blocks)}}:
            for summary in filter(None, map(_one_line, blocks)):
                say(summary)
        case {"type": "rate_limit_event", "rate_limit_info": {"status": "rejected"}}:
            ending.resets_at = event["rate_limit_info"].get("resetsAt") or time.time() + _UNSTATED_WAIT
            ending.needs_credits = event["rate_limit_info"].get("errorCode") == "credits_required"
        case {"type": "result"}:
            ending.ran_out_of_turns = event.get("subtype") == "error_max_turns"
            failed = event.get("is_error") and not ending.ran_out_of_turns
            ending.failure = str(event.get("result") or event.get("errors") or event.get("subtype")) if failed else None


def _one_line(block: Json) -> str:
    if block["type"] == "tool_use":
        return f"  {block['name'].rpartition('__')[2]} {block['input'].get('primitive', '')}".rstrip()
    return str(block.get("text", "")).strip().partition("\n")[0][:200]
