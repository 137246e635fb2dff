"""Loaded by the `schemathesis` command in tests/service/test_openapi.py."""

import httpx
import schemathesis

from fuzzyserve.http.schemas import NDJSON_MEDIA_TYPE, SAMPLE_RULE_BASE

schemathesis.serializer.alias(NDJSON_MEDIA_TYPE, "text/plain")


@schemathesis.hook
def after_call(_context, case, response):
    """Restore a deleted model, for the requests that follow."""
    if case.method == "DELETE" and response.status_code == 200:
        request = response.request
        token = {"authorization": request.headers["authorization"]}
        httpx.put(request.url, json=SAMPLE_RULE_BASE, headers=token, trust_env=False)
