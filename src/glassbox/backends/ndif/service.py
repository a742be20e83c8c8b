"""Finds where NDIF is, and what it hosts.

The host and the key come from the environment alone. Results are unpickled, so no tool's argument may choose the host.
"""

import json
import os
import urllib.error
import urllib.request
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import urlsplit

from glassbox.core.errors import GlassboxError, suggest
from glassbox.core.schema import Json

PUBLIC_HOST = "https://api.ndif.us"
PATIENCE = 20
"""The server has this many seconds to answer a request."""


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    def redirect_request(self, *_: Any) -> None:
        """Refuse a redirect, which would carry the key to another host."""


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
            raise GlassboxError("bad_argument", "NDIF_HOST must start with http:// or https://. Mend it.")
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

    def deployment(self, model: str) -> Json:
        """Find a model.

        A name without its publisher, as gpt2, serves if only one model, or one running model, has it.
        """
        hosted = self.deployments()
        matching = [entry for entry in hosted if f"/{entry['repo_id']}".lower().endswith(f"/{model.lower()}")]
        matching = [entry for entry in matching if entry.get("application_state") == "RUNNING"] or matching
        matching = [entry for entry in matching if entry["repo_id"].lower() == model.lower()] or matching
        if len({entry["repo_id"] for entry in matching}) != 1:
            remedy = suggest(model, sorted({entry["repo_id"] for entry in hosted}))
            raise GlassboxError("bad_model", f"'{model}' is not hosted on {self.name}. {remedy}")
        return matching[0]

    def account(self) -> Json:
        """Say whether the key is recognised, and give its tags. Its owner is left out."""
        account = self._get("whoami") if self.key else {}
        return {"recognised": bool(account.get("email")), "tags": account.get("tags") or []}

    def overview(self) -> Json:
        try:
            fields = {
                "model": "repo_id",
                "level": "deployment_level",
                "state": "application_state",
                "precision": "dtype",
            }
            models = [{name: deployment.get(key) for name, key in fields.items()} for deployment in self.deployments()]
            return {"host": self.name, "key_recognised": self.account()["recognised"], "models": models}
        except GlassboxError as error:
            return {"host": self.name, "error": error.message}

    def unreachable(self, cause: object) -> GlassboxError:
        text = str(cause).replace(self.key, "[key]") if self.key else str(cause)
        return GlassboxError(
            "unreachable", f"NDIF at {self.name} does not answer ({text[:200]}). Check NDIF_HOST, or try later."
        )

    def _get(self, path: str) -> Json:
        request = urllib.request.Request(f"{self.host}/{path}", headers=self.headers)
        try:
            with urllib.request.build_opener(_NoRedirects).open(request, timeout=PATIENCE) as response:
                return dict(json.load(response))
        except urllib.error.HTTPError as error:
            if path == "whoami" and error.code in (400, 401, 403, 404):
                return {}
            raise self.unreachable(f"HTTP {error.code}") from None
        except (OSError, ValueError, TypeError) as error:
            raise self.unreachable(getattr(error, "reason", error)) from None
