"""The methods of `AsyncClient` for the routes under `/admin`."""

import io
import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Literal, cast

from msgspec.json import encode

from fuzzyserve.client import types
from fuzzyserve.client.base import BaseClient, StrPath
from fuzzyserve.client.batch import (
    ReplayableFileBody,
)
from fuzzyserve.client.encoding import (
    FeatureValues,
    encode_labeled_lines,
    to_json_value,
)
from fuzzyserve.client.errors import ClientError
from fuzzyserve.client.transport import (
    RequestSpec,
    load_admin_token,
)
from fuzzyserve.store.catalog import MAX_NOTE_LENGTH
from fuzzyserve.store.keys import validate_model_name
from ruleengine.utils.files import open_atomic
lazy from ruleengine.core.persistence import verify_model_file  # imports NumPy


class AdminMethods(BaseClient):
    async def models(self) -> list[types.ModelListEntry]:
        request = RequestSpec(
            "GET", "/admin/models", load_admin_token(self._settings), is_idempotent=True
        )
        listing = await self._transport.fetch_json(request)
        return cast(list[types.ModelListEntry], listing["models"])

    async def push(
        self,
        source: StrPath | Mapping[str, Any],
        model: str = "default",
        *,
        activate: bool = True,
        drop_pinned: bool = False,
        force: bool = False,
        note: str | None = None,
        if_version: int | None = None,
    ) -> types.SwitchResponse:
        """Create a version from a file or a JSON rule base, and wait for any activation.

        `note` appears in the list of versions. For a file, it defaults to the file's name.
        """
        if note is None and not isinstance(source, Mapping):
            note = os.fsencode(Path(source).name).decode(errors="replace")[:MAX_NOTE_LENGTH]
        request = self._build_admin_request("PUT", model, "", if_version)
        request.query = {"activate": activate, "note": note} | _build_switch_query(
            drop_pinned, force
        )
        _set_upload_body(request, source)
        return cast(types.SwitchResponse, await self._transport.fetch_json(request))

    async def pull(
        self, path: StrPath, model: str = "default", *, version: int | None = None
    ) -> int:
        """Download a version, including its online updates, and return its number."""
        request = self._build_admin_request("GET", model, "/export", None)
        request.query = {"version": version}
        with ExitStack() as stack:
            file = stack.enter_context(open_atomic(path))
            headers = await self._transport.download_response(request, file)
            await self._backend.run_blocking(verify_model_file, file)
            await self._backend.run_blocking(stack.pop_all().close)  # calls fsync
        return int(headers["etag"].removeprefix("W/").strip('"'))

    async def activate(
        self,
        version: int,
        model: str = "default",
        *,
        drop_pinned: bool = False,
        force: bool = False,
        if_version: int | None = None,
    ) -> types.SwitchResponse:
        request = self._build_admin_request("POST", model, "/activate", if_version)
        request.query = _build_switch_query(drop_pinned, force)
        request.body = encode({"version": to_json_value(version)})
        return cast(types.SwitchResponse, await self._transport.fetch_json(request))

    async def rollback(
        self, model: str = "default", *, drop_pinned: bool = False, if_version: int | None = None
    ) -> types.SwitchResponse:
        """Activate the previously active version. Each call goes back one more version."""
        return await self._revert_version(model, "/rollback", drop_pinned, if_version)

    async def reset(
        self, model: str = "default", *, drop_pinned: bool = False, if_version: int | None = None
    ) -> types.SwitchResponse:
        """Activate the active version's original upload. The updated model is kept, inactive."""
        return await self._revert_version(model, "/reset", drop_pinned, if_version)

    async def _revert_version(
        self, model: str, action: str, drop_pinned: bool, if_version: int | None
    ) -> types.SwitchResponse:
        request = self._build_admin_request("POST", model, action, if_version)
        request.query = _build_switch_query(drop_pinned)
        return cast(types.SwitchResponse, await self._transport.fetch_json(request))

    async def configure(
        self,
        model: str = "default",
        *,
        learning: bool | None = None,
        forgetting: float | Literal["auto"] | None = None,
        if_version: int | None = None,
    ) -> types.ConfigureResponse:
        """Pause or resume learning, or change `forgetting`. `None` leaves a setting unchanged."""
        request = self._build_admin_request("PATCH", model, "", if_version)
        request.body = encode(to_json_value({"learning": learning, "forgetting": forgetting}))
        return cast(types.ConfigureResponse, await self._transport.fetch_json(request))

    async def checkpoint(
        self, model: str = "default", *, if_version: int | None = None
    ) -> types.CheckpointResponse:
        """Save the model's current state as an inactive version."""
        request = self._build_admin_request("POST", model, "/checkpoint", if_version)
        return cast(types.CheckpointResponse, await self._transport.fetch_json(request))

    async def transfer(
        self,
        rows: Iterable[FeatureValues],
        classes: Iterable[object],
        *,
        model: str = "default",
        version: int | None = None,
        if_version: int | None = None,
    ) -> types.TransferResponse:
        """Create an inactive version that is adapted to the domain of `rows`."""
        request = self._build_admin_request("POST", model, "/transfer", if_version)
        request.query = {"version": version}
        request.body = await self._backend.run_blocking(encode_labeled_lines, rows, classes)
        return cast(types.TransferResponse, await self._transport.fetch_json(request))

    async def delete(self, model: str, *, if_version: int | None = None) -> None:
        """Delete a model and all of its versions."""
        await self._transport.fetch_json(self._build_admin_request("DELETE", model, "", if_version))

    async def delete_version(
        self, version: int, model: str = "default", *, if_version: int | None = None
    ) -> None:
        """Delete one inactive version, including its online updates."""
        request = self._build_admin_request("DELETE", model, f"/versions/{version:d}", if_version)
        await self._transport.fetch_json(request)

    async def put_policy(
        self,
        source: StrPath | Mapping[str, Any],
        model: str = "default",
        *,
        if_revision: int | None = None,
    ) -> types.PolicyCommitResponse:
        """Replace the policy with a JSON file or a mapping. `if_revision=0` requires none."""
        request = self._build_admin_request("PUT", model, "/policy", if_revision)
        _set_upload_body(request, source)
        return cast(types.PolicyCommitResponse, await self._transport.fetch_json(request))

    async def get_policy(
        self, model: str = "default", *, revision: int | None = None
    ) -> types.PolicyResponse:
        """Return the current policy or an earlier `revision`, with the history of revisions."""
        request = self._build_admin_request("GET", model, "/policy", None)
        request.query = {"revision": revision}
        return cast(types.PolicyResponse, await self._transport.fetch_json(request))

    async def get_policy_history(self, model: str = "default") -> list[types.PolicyHistoryEntry]:
        """Return the policy's revisions, oldest first, even if the last one is a deletion."""
        try:
            return (await self.get_policy(model))["history"]
        except ClientError as error:
            if error.field != "policy":
                raise
        return (await self.get_policy(model, revision=1))["history"]

    async def delete_policy(
        self, model: str = "default", *, if_revision: int | None = None
    ) -> types.PolicyCommitResponse:
        """Stop applying the policy. Its revisions remain readable."""
        request = self._build_admin_request("DELETE", model, "/policy", if_revision)
        return cast(types.PolicyCommitResponse, await self._transport.fetch_json(request))

    async def put_rollout(
        self,
        version: int,
        model: str = "default",
        *,
        fraction: float = 0,
        shadow: bool = False,
        drop_pinned: bool = False,
        force: bool = False,
        if_version: int | None = None,
    ) -> types.RolloutResponse:
        """Run a stored version as a shadow, or as a canary for `fraction` of the requests."""
        request = self._build_admin_request("PUT", model, "/rollout", if_version)
        request.query = _build_switch_query(drop_pinned, force)
        body = {"version": version, "fraction": fraction, "shadow": shadow}
        request.body = encode(to_json_value(body))
        return cast(types.RolloutResponse, await self._transport.fetch_json(request))

    async def get_rollout(self, model: str = "default") -> types.RolloutResponse:
        """Compare the rollout's version with the active one. `activate` promotes it."""
        request = self._build_admin_request("GET", model, "/rollout", None)
        return cast(types.RolloutResponse, await self._transport.fetch_json(request))

    async def delete_rollout(self, model: str = "default", *, if_version: int | None = None) -> int:
        """End the rollout, and return the number of its version, which stays stored."""
        request = self._build_admin_request("DELETE", model, "/rollout", if_version)
        return int((await self._transport.fetch_json(request))["version"])

    async def get_drift(
        self,
        model: str = "default",
        *,
        version: int | None = None,
        features: Sequence[str] = (),
        limit: int | None = None,
        hours: int | None = None,
    ) -> types.DriftResponse:
        """Compare the latest served rows, or those of `hours`, with the reference distributions."""
        request = self._build_admin_request("GET", model, "/drift", None)
        request.query = {"version": version, "feature": features, "limit": limit, "hours": hours}
        return cast(types.DriftResponse, await self._transport.fetch_json(request))

    async def reset_drift(self, model: str = "default", *, version: int | None = None) -> None:
        """Empty the window, and a reference that was taken from a first window."""
        request = self._build_admin_request("DELETE", model, "/drift", None)
        request.query = {"version": version}
        await self._transport.download_response(request, io.BytesIO())

    def _build_admin_request(
        self, method: str, model: str, action: str, if_match: int | None
    ) -> RequestSpec:
        """Build an admin request. Only GET is retried: a second rollback would go back further."""
        return RequestSpec(
            method,
            f"/admin/models/{validate_model_name(model)}{action}",
            load_admin_token(self._settings),
            is_idempotent=method == "GET",
            headers={} if if_match is None else {"if-match": f'"{if_match}"'},
            min_timeout_seconds=2 * self._settings.swap_seconds,
        )


def _set_upload_body(request: RequestSpec, source: StrPath | Mapping[str, Any]) -> None:
    if isinstance(source, Mapping):
        request.body = encode(to_json_value(source))
        return
    file_bytes = os.stat(source).st_size
    request.body = ReplayableFileBody(source)
    if Path(source).is_file():  # lets the server reject an oversized file immediately
        request.headers["content-length"] = str(file_bytes)


def _build_switch_query(drop_pinned: bool, force: bool = False) -> dict[str, Any]:
    return {"pinned": "drop" if drop_pinned else None, "force": force or None}
