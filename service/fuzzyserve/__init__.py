"""The fuzzyserve service and its Python client."""

# Lazy, so that `fuzzyserve --help` does not import httpx.
lazy from fuzzyserve.client import types as replies
lazy from fuzzyserve.client.async_client import AsyncClient
lazy from fuzzyserve.client.batch import Batch
lazy from fuzzyserve.client.client import Client
lazy from fuzzyserve.client.errors import ClientError, NoAnswerError

__all__ = ["AsyncClient", "Batch", "Client", "ClientError", "NoAnswerError", "replies"]
