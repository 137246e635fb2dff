"""Bearer-token authorization of the routes."""

from fastapi import Depends, Request, params
from fastapi.security import HTTPBearer
from starlette.types import Scope

from fuzzyserve.auth import check_token
from fuzzyserve.errors import MethodNotAllowedError, UnauthorizedError
from fuzzyserve.http.asgi import get_header
from fuzzyserve.settings import Settings

BEARER_SCHEME = HTTPBearer(auto_error=False)


def require_admin_token(settings: Settings) -> list[params.Depends]:
    async def authorize(request: Request) -> None:
        check_token(get_header(request.scope, b"authorization"), settings.admin_token)

    return [Depends(BEARER_SCHEME), Depends(authorize)]


def check_classify_token(scope: Scope, settings: Settings) -> None:
    if settings.classify_token:
        check_token(
            get_header(scope, b"authorization"), settings.classify_token, settings.admin_token
        )


def check_classify_request(scope: Scope, settings: Settings) -> None:
    """Check the method and token of a request to a route that bypasses FastAPI."""
    if scope["method"] != "POST":
        raise MethodNotAllowedError("this route accepts only POST")
    check_classify_token(scope, settings)


def require_classify_token(settings: Settings) -> list[params.Depends]:
    async def authorize(request: Request) -> None:
        check_classify_token(request.scope, settings)

    return [Depends(BEARER_SCHEME), Depends(authorize)] if settings.classify_token else []


def has_valid_token(scope: Scope, settings: Settings) -> bool:
    """Return whether the request has the admin or the classify token.

    Only such requests may see the categories and rules that few examples support.
    """
    if not (authorization := get_header(scope, b"authorization")):
        return False
    try:
        check_token(authorization, settings.admin_token, settings.classify_token)
    except UnauthorizedError:
        return False
    return True
