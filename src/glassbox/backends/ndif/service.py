"""Queries NDIF's HTTP API for the hosted models and the account, with retries.

The host and the key come from the environment alone. Results are unpickled, so no tool's argument may choose the host.
"""

import json
import os
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypeVar
from urllib.parse import urlsplit

import httpx
import tenacity

from glassbox.core.errors import GlassboxError, listed, suggest
from glassbox.core.schema import Json

PUBLIC_HOST = "https://api.ndif.us"
REQUEST_TIMEOUT = 20
"""The server has this many seconds to answer a request."""
_STATUS_TIMEOUT = 90
"""The server may take a minute to gather its status."""
_PAUSES = (2, 10, 30)
"""The seconds to wait before each retry. Neither a query nor a job changes anything on NDIF, so a retry is safe."""
_NO_SERVER = (httpx.ConnectError, httpx.ConnectTimeout)
MAIN = "main"
T = TypeVar("T")


@dataclass(frozen=True)
class Service:
    host: str
    key: str = field(repr=False)

    @classmethod
    def configured(cls) -> "Service | None":
        host, key = (os.environ.get(name, "").strip() for name in ("NDIF_HOST", "NDIF_API_KEY"))
        if not (key.isascii() and key.isprintable()):
            raise GlassboxError("bad_key", "NDIF_API_KEY holds characters that no key has. Copy it again.")
        if host and not host.startswith(("http://", "https://")):
            raise GlassboxError("bad_argument", "NDIF_HOST must start with http:// or https://. Fix it.")
        return cls(host.rstrip("/") or PUBLIC_HOST, key) if host or key else None

    @classmethod
    def required(cls) -> "Service":
        service = cls.configured()
        if service:
            return service
        raise GlassboxError(
            "bad_key", "ndif needs NDIF_API_KEY in the environment, and NDIF_HOST for a cluster of your own."
        )

    @property
    def name(self) -> str:
        return urlsplit(self.host).netloc.rpartition("@")[2]

    @property
    def headers(self) -> dict[str, str]:
        return {"ndif-api-key": self.key} if self.key else {}

    def deployments(self) -> list[Json]:
        listed = self._get("status").get("deployments", {})
        return [
            deployment
            for deployment in (listed.values() if isinstance(listed, dict) else listed)
            if deployment.get("repo_id")
        ]

    def deployment(self, model: str, revision: str | None = None) -> Json:
        """Find a model, by default at its main revision, or at another if that is the only one.

        A name without its publisher, as gpt2, serves if only one model, or one running model, has it.
        """
        hosted = self.deployments()
        named = [entry for entry in hosted if f"/{entry['repo_id']}".lower().endswith(f"/{model.lower()}")]
        running = [entry for entry in named if entry.get("application_state") == "RUNNING"]
        names = {entry["repo_id"] for entry in running or named}
        names = {name for name in names if name.lower() == model.lower()} or names
        if len(names) != 1:
            remedy = suggest(model, sorted({entry["repo_id"] for entry in hosted}))
            raise GlassboxError("bad_model", f"'{model}' is not hosted on {self.name}. {remedy}")
        by_revision = {revision_of(entry): entry for entry in [*named, *running] if entry["repo_id"] in names}
        wanted = revision or (next(iter(by_revision)) if len(by_revision) == 1 else MAIN)
        if wanted not in by_revision:
            raise GlassboxError(
                "bad_model",
                f"{self.name} does not host '{model}' at {wanted}. Set revision to one of: {listed(by_revision)}.",
            )
        return by_revision[wanted]

    def account(self) -> Json:
        """Return whether the key is recognised, and give its tags. Its owner is left out."""
        account = self._get("whoami") if self.key else {}
        return {"recognised": bool(account.get("email")), "tags": account.get("tags") or []}

    def overview(self) -> Json:
        try:
            fields = {
                "model": "repo_id",
                "level": "deployment_level",
                "pinned": "pinned",
                "state": "application_state",
                "precision": "dtype",
            }
            models = [
                {name: deployment.get(key) for name, key in fields.items()} | {"revision": revision_of(deployment)}
                for deployment in self.deployments()
            ]
            return {"host": self.name, "key_recognised": self.account()["recognised"], "models": models}
        except GlassboxError as error:
            return {"host": self.name, "error": error.message}

    def unreachable(self, cause: object) -> GlassboxError:
        text = str(cause).replace(self.key, "[key]") if self.key else str(cause)
        return GlassboxError(
            "unreachable", f"NDIF at {self.name} does not answer ({text[:200]}). Check NDIF_HOST, or try later."
        )

    def _get(self, path: str) -> Json:
        """httpx follows no redirect, which could carry the key to another host."""
        timeout = _STATUS_TIMEOUT if path == "status" else REQUEST_TIMEOUT

        def request() -> Json:
            response = httpx.get(f"{self.host}/{path}", headers=self.headers, timeout=timeout)
            if path == "whoami" and response.status_code in (400, 401, 403, 404):
                return {}
            return dict(response.raise_for_status().json())

        try:
            return with_retries(request, lambda error: is_transient(error) and not isinstance(error, _NO_SERVER))
        except httpx.HTTPStatusError as error:
            raise self.unreachable(f"HTTP {error.response.status_code}") from None
        except (httpx.HTTPError, httpx.InvalidURL, ValueError, TypeError) as error:
            raise self.unreachable(error) from None


def with_retries(
    call: Callable[[], T], should_retry: Callable[[BaseException], bool], sleep: Callable[[float], None] = time.sleep
) -> T:
    return tenacity.Retrying(
        retry=tenacity.retry_if_exception(should_retry),
        wait=tenacity.wait_chain(*map(tenacity.wait_fixed, _PAUSES)),
        stop=tenacity.stop_after_attempt(1 + len(_PAUSES)),
        sleep=sleep,
        reraise=True,
    )(call)


def is_transient(error: BaseException) -> bool:
    """Return whether an HTTP request failed because of the network or a busy server."""
    if isinstance(error, httpx.HTTPStatusError):
        return error.response.is_server_error or error.response.status_code == httpx.codes.TOO_MANY_REQUESTS
    return isinstance(error, httpx.TransportError)


def key_settings(deployment: Json) -> Json:
    """Return what a deployment's key says of how the model was loaded. A cold model has no key."""
    key = deployment.get("model_key")
    return json.loads(key.partition(":")[2]) if key else {}


def revision_of(deployment: Json) -> str:
    return key_settings(deployment).get("revision") or deployment.get("revision") or MAIN
