"""Storage of the admin token and validation of bearer tokens."""

import hmac
import secrets
import tempfile
from contextlib import suppress
from pathlib import Path

from pydantic import SecretStr

from fuzzyserve.errors import ServiceError, UnauthorizedError


def get_token_path(data_dir: Path) -> Path:
    return data_dir / "admin-token"


def load_or_create_token(data_dir: Path) -> SecretStr:
    """Return the admin token stored in `data_dir`, generating it on first use."""
    path = get_token_path(data_dir)
    if not path.exists():
        # Hard-linking a complete file (mode 0600) is atomic, so concurrent servers get one token.
        with tempfile.NamedTemporaryFile("w", dir=data_dir) as temp_file, suppress(FileExistsError):
            print(secrets.token_hex(24), file=temp_file, flush=True)
            path.hardlink_to(temp_file.name)
    token = path.read_text().strip()
    if not token:
        raise ServiceError(f"{path} is empty; delete it to have a new token generated")
    return SecretStr(token)


def check_token(header: bytes, *accepted_tokens: SecretStr | None) -> None:
    """Raise `UnauthorizedError` unless the Authorization `header` has an accepted token."""
    scheme, _, credentials = header.partition(b" ")
    if scheme.lower() != b"bearer":
        raise UnauthorizedError("this route needs the header 'Authorization: Bearer TOKEN'")
    expected_tokens = (
        token.get_secret_value().encode() for token in accepted_tokens if token is not None
    )
    if not any(hmac.compare_digest(credentials.strip(), token) for token in expected_tokens):
        raise UnauthorizedError("the token is not valid for this route")
