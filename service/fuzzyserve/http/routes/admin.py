"""The routes under `/admin`."""

import asyncio
import json
from collections.abc import AsyncIterator
from typing import Annotated

from fastapi import APIRouter, Depends, Header, Path, Query, Request, Response
from fastapi.responses import StreamingResponse
from pydantic import BaseModel

from fuzzyserve.admin.checkpoints import CheckpointManager
from fuzzyserve.admin.configuration import configure_model
from fuzzyserve.admin.listing import list_models
from fuzzyserve.admin.transfers import transfer_version
from fuzzyserve.admin.versions import SwitchResult, VersionAdmin
from fuzzyserve.http.access import require_admin_token
from fuzzyserve.http.body import (
    MAX_ADMIN_BODY_BYTES,
    iter_body_chunks,
    parse_json_body,
    read_full_body,
    require_complete_body,
)
from fuzzyserve.http.capacity import run_in_admin_pool
from fuzzyserve.http.disk_guard import DiskGuard
from fuzzyserve.http.schemas import (
    ERROR_RESPONSES,
    NDJSON_MEDIA_TYPE,
    SAMPLE_LABELED_EXAMPLE,
    SAMPLE_RULE_BASE,
    ActivateOptions,
    Checkpointed,
    Configured,
    Deleted,
    DeletedVersion,
    ExportOptions,
    Listing,
    ModelPatch,
    NoOptions,
    Switched,
    SwitchOptions,
    Transferred,
    UploadOptions,
    UploadPreview,
    VersionNumber,
    describe_request_body,
)
from fuzzyserve.http.upload_spool import spool_upload
from fuzzyserve.settings import Settings
from fuzzyserve.store.model_hash import ModelContent
from fuzzyserve.store.repository import ModelStore
from fuzzyserve.updates.writer import UpdateWriter
from ruleengine.core.persistence import iter_model_bytes

ModelNamePath = Annotated[str, Path(examples=["default"])]
EmptyQuery = Annotated[NoOptions, Query()]
IfMatchHeader = Annotated[str | None, Header(description="Proceed only if this version is active")]

_BINARY_MEDIA_TYPE = "application/octet-stream"
_BINARY_CONTENT = {_BINARY_MEDIA_TYPE: {"schema": {"type": "string", "format": "binary"}}}


def _build_switch_response(switch_result: SwitchResult, response: Response) -> Switched:
    response.headers["etag"] = f'"{switch_result.version}"'
    return Switched(**switch_result._asdict())


def create_admin_router(
    store: ModelStore,
    admin: VersionAdmin,
    checkpoints: CheckpointManager,
    writer: UpdateWriter,
    disk_guard: DiskGuard,
    settings: Settings,
) -> APIRouter:
    async def read_body[Schema: BaseModel](request: Request, schema: type[Schema]) -> Schema:
        return await parse_json_body(request, schema, MAX_ADMIN_BODY_BYTES, settings)

    async def translate_disk_errors() -> AsyncIterator[None]:
        async with disk_guard.translate_errors():
            yield

    router = APIRouter(
        prefix="/admin/models",
        tags=["admin"],
        dependencies=[*require_admin_token(settings), Depends(translate_disk_errors)],
        responses=ERROR_RESPONSES,
    )

    @router.get("", name="list_models")
    def get_models(_: EmptyQuery) -> Listing:
        """List every model with its stored versions."""
        listing = {"models": list_models(store), "keep_versions": settings.keep_versions}
        return Listing.model_validate(listing)

    @router.put(
        "/{name}",
        response_model_exclude_defaults=True,
        openapi_extra=describe_request_body(
            {"type": "object"}, SAMPLE_RULE_BASE, **_BINARY_CONTENT
        ),
    )
    async def upload(
        name: ModelNamePath,
        options: Annotated[UploadOptions, Query()],
        request: Request,
        response: Response,
        if_match: IfMatchHeader = None,
    ) -> Switched | UploadPreview:
        """Create a version from a model file or a JSON rule base, and switch to it.

        The response is sent once every running worker serves it.
        """
        await asyncio.to_thread(admin.check_upload, name, if_match)
        declared_bytes = int(request.headers.get("content-length", 0))
        disk_guard.check_space(min(declared_bytes, settings.max_model_bytes))
        chunks = iter_body_chunks(
            request.scope, request.receive, settings.max_model_bytes, settings
        )
        async with spool_upload(chunks, settings.data_dir) as file:
            if options.dry_run:
                kind, difference = await run_in_admin_pool(
                    request, admin.preview_upload, name, file
                )
                return UploadPreview(kind=kind, **difference._asdict())
            disk_guard.check_space(file.tell())
            switch_result = await run_in_admin_pool(
                request,
                admin.upload_version,
                name,
                file,
                options.activate,
                options.should_migrate_pinned,
                options.force,
                options.note,
                if_match,
            )
        return _build_switch_response(switch_result, response if options.activate else Response())

    @router.post(
        "/{name}/activate",
        response_model_exclude_defaults=True,
        openapi_extra=describe_request_body(VersionNumber.model_json_schema(), {"version": 1}),
    )
    async def activate(
        name: ModelNamePath,
        options: Annotated[ActivateOptions, Query()],
        request: Request,
        response: Response,
        if_match: IfMatchHeader = None,
    ) -> Switched:
        """Switch to a stored version or a checkpoint."""
        version = (await read_body(request, VersionNumber)).version
        switch_result = await run_in_admin_pool(
            request,
            admin.activate_version,
            name,
            version,
            options.should_migrate_pinned,
            options.force,
            if_match,
        )
        return _build_switch_response(switch_result, response)

    @router.post("/{name}/checkpoint")
    async def checkpoint(
        name: ModelNamePath, _: EmptyQuery, request: Request, if_match: IfMatchHeader = None
    ) -> Checkpointed:
        """Save the current state as an inactive version. Activate it to restore that state."""
        await read_body(request, NoOptions)
        disk_guard.check_space()
        version, revision, pruned = await run_in_admin_pool(
            request, checkpoints.create_checkpoint, name, if_match, "requested"
        )
        return Checkpointed(version=version.number, revision=revision, pruned=pruned)

    ndjson_content = {
        NDJSON_MEDIA_TYPE: {
            "schema": {"type": "string"},
            "example": json.dumps(SAMPLE_LABELED_EXAMPLE),
        }
    }

    @router.post(
        "/{name}/transfer",
        openapi_extra={"requestBody": {"required": True, "content": ndjson_content}},
    )
    async def transfer(
        name: ModelNamePath,
        options: Annotated[ExportOptions, Query()],
        request: Request,
        if_match: IfMatchHeader = None,
    ) -> Transferred:
        """Create an inactive version adapted to a new domain, from one example on each line."""
        await asyncio.to_thread(admin.check_upload, name, if_match)
        body = await read_full_body(
            request.scope, request.receive, settings.max_update_bytes, settings
        )
        disk_guard.check_space()
        version, source, pruned, report = await run_in_admin_pool(
            request, transfer_version, store, name, options.version, if_match, body
        )
        return Transferred(version=version, source=source, pruned=pruned, **dict(report))

    @router.post("/{name}/rollback", response_model_exclude_defaults=True)
    async def rollback(
        name: ModelNamePath,
        options: Annotated[SwitchOptions, Query()],
        request: Request,
        response: Response,
        if_match: IfMatchHeader = None,
    ) -> Switched:
        """Switch to the previously active version. Each call goes one version further back."""
        await read_body(request, NoOptions)
        switch_result = await run_in_admin_pool(
            request, admin.roll_back_model, name, options.should_migrate_pinned, if_match
        )
        return _build_switch_response(switch_result, response)

    @router.post("/{name}/reset", response_model_exclude_defaults=True)
    async def reset(
        name: ModelNamePath,
        options: Annotated[SwitchOptions, Query()],
        request: Request,
        response: Response,
        if_match: IfMatchHeader = None,
    ) -> Switched:
        """Switch to the active version's original upload. The learned version is kept, inactive."""
        await read_body(request, NoOptions)
        disk_guard.check_space()
        switch_result = await run_in_admin_pool(
            request, admin.reset_model, name, options.should_migrate_pinned, if_match
        )
        return _build_switch_response(switch_result, response)

    @router.patch(
        "/{name}",
        openapi_extra=describe_request_body(ModelPatch.model_json_schema(), {"learning": True}),
    )
    async def configure(
        name: ModelNamePath, _: EmptyQuery, request: Request, if_match: IfMatchHeader = None
    ) -> Configured:
        """Pause or resume learning, or change the active version's `forgetting`."""
        patch = await read_body(request, ModelPatch)
        # Bypasses the admin pool: a pause must not queue behind uploads.
        configuration = await asyncio.to_thread(
            configure_model, store, writer, name, patch.learning, patch.forgetting, if_match
        )
        return Configured.model_validate(configuration._asdict())

    @router.get(
        "/{name}/export",
        response_class=StreamingResponse,
        responses={200: {"content": _BINARY_CONTENT, "description": "A model file"}},
    )
    async def export(
        name: ModelNamePath, options: Annotated[ExportOptions, Query()], request: Request
    ) -> StreamingResponse:
        """Download a version as a model file, with all that it has learned."""
        model, version = await run_in_admin_pool(
            request, admin.export_version, name, options.version
        )
        headers = {
            "etag": f'"{version}"',
            "model-hash": await run_in_admin_pool(
                request, lambda: ModelContent.from_model(model).model_hash
            ),
            "content-disposition": f'attachment; filename="{name}-{version}.fuzzy"',
        }
        return StreamingResponse(
            iter_model_bytes(model), headers=headers, media_type=_BINARY_MEDIA_TYPE
        )

    @router.delete("/{name}", dependencies=require_complete_body(settings))
    def delete(name: ModelNamePath, _: EmptyQuery, if_match: IfMatchHeader = None) -> Deleted:
        """Remove a model with all of its versions."""
        admin.delete_model(name, if_match)
        return Deleted(deleted=name)

    @router.delete("/{name}/versions/{version}", dependencies=require_complete_body(settings))
    def delete_version(
        name: ModelNamePath, version: int, _: EmptyQuery, if_match: IfMatchHeader = None
    ) -> DeletedVersion:
        """Remove one inactive version, with what it has learned."""
        admin.delete_version(name, version, if_match)
        return DeletedVersion(deleted=version)

    return router
