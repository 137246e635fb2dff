"""Serves the web console: its page at `/`, its files under `/console`, and its JSON routes."""

from collections.abc import Iterator
from importlib.resources import files
from importlib.resources.abc import Traversable

from fastapi import APIRouter, Response

from fuzzyserve.errors import NotFoundError
from fuzzyserve.http.routes.effects import create_effect_router
from fuzzyserve.http.routes.live_models import create_live_model_router
from fuzzyserve.http.routes.policy_inspection import create_policy_inspection_router
from fuzzyserve.http.routes.profile import create_profile_router
from fuzzyserve.serving.manager import ModelManager
from fuzzyserve.settings import Settings
from ruleengine.utils.errors import format_value

_INDEX_FILENAME = "index.html"
_MEDIA_TYPES = {
    "html": "text/html",
    "css": "text/css",
    "js": "text/javascript",
    "svg": "image/svg+xml",
}
_CONTENT_SECURITY_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'; trusted-types 'none'"
)
_RESPONSE_HEADERS = {
    "content-security-policy": _CONTENT_SECURITY_POLICY,
    "x-content-type-options": "nosniff",
    "referrer-policy": "no-referrer",
    "cache-control": "no-cache",  # otherwise an upgrade could mix old and new modules
}

type _Asset = tuple[bytes, str]  # the content and its media type


def create_console_api_router(manager: ModelManager, settings: Settings) -> APIRouter:
    router = APIRouter()
    router.include_router(create_live_model_router(manager, settings))
    router.include_router(create_profile_router(manager, settings))
    router.include_router(create_effect_router(manager, settings))
    router.include_router(create_policy_inspection_router(manager, settings))
    return router


def _iter_assets(directory: Traversable, prefix: str = "") -> Iterator[tuple[str, _Asset]]:
    for entry in directory.iterdir():
        if entry.is_dir():
            yield from _iter_assets(entry, f"{prefix}{entry.name}/")
        elif media_type := _MEDIA_TYPES.get(entry.name.rpartition(".")[2]):
            yield prefix + entry.name, (entry.read_bytes(), media_type)


def create_console_router() -> APIRouter:
    router = APIRouter(include_in_schema=False)
    assets = dict(_iter_assets(files("fuzzyserve") / "console"))
    index_html, _ = assets.pop(_INDEX_FILENAME)

    @router.api_route("/", methods=["GET", "HEAD"])
    async def get_index_page() -> Response:
        return Response(index_html, headers=_RESPONSE_HEADERS, media_type=_MEDIA_TYPES["html"])

    @router.api_route("/console/{name:path}", methods=["GET", "HEAD"])
    async def get_asset(name: str) -> Response:
        if name not in assets:
            raise NotFoundError(f"the console has no file {format_value(name)}")
        content, media_type = assets[name]
        return Response(content, headers=_RESPONSE_HEADERS, media_type=media_type)

    return router
