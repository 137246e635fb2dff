"""Decodes the JSON of an inference request, and leaves each tensor's data as raw JSON."""

import re
from codecs import BOM_UTF8
from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Raw, Struct

from ruleengine.core.manifest import MAX_FEATURES
from ruleengine.utils.errors import InputError

MAX_ID_LENGTH = 1024

# Matches are short, so that other threads can acquire the GIL between them.
_TOKEN_PATTERN = re.compile(rb'"(?:[^"\\]++|\\.)*+"?|NaN|[^"N]{1,16384}', re.DOTALL)
_BINARY_DATA_HINT = (
    "; binary data needs the header Inference-Header-Content-Length with the JSON's size"
)

# Not a `type` statement, for which pydantic would add a named schema to the OpenAPI document.
Datatype = Literal[
    "BOOL",
    "UINT8",
    "UINT16",
    "UINT32",
    "UINT64",
    "INT8",
    "INT16",
    "INT32",
    "INT64",
    "FP16",
    "BF16",
    "FP32",
    "FP64",
    "BYTES",
]
type _NonNegativeInt = Annotated[int, Meta(ge=0, le=2**62)]


class ProtocolParameters(Struct, frozen=True):
    """Parameters of a request, an input or an output. Others, such as `priority`, are ignored."""

    binary_data_output: bool = False
    binary_data_size: _NonNegativeInt | None = None
    binary_data: bool | None = None
    classification: Raw = Raw()
    shared_memory_region: Raw = Raw()

    def __post_init__(self) -> None:
        if self.classification or self.shared_memory_region:
            extension = "classification" if self.classification else "shared memory"
            raise ValueError(f"the {extension} extension is not supported")


DEFAULT_PARAMETERS = ProtocolParameters()


class InputMessage(Struct):
    name: str
    shape: Annotated[list[_NonNegativeInt], Meta(min_length=1, max_length=2)]
    datatype: Datatype
    data: Raw = Raw()
    parameters: ProtocolParameters | None = None


class OutputMessage(Struct):
    name: str
    parameters: ProtocolParameters | None = None


class RequestMessage(Struct):
    inputs: Annotated[list[InputMessage], Meta(min_length=1, max_length=MAX_FEATURES)]
    outputs: list[OutputMessage] | None = None
    id: Annotated[str, Meta(max_length=MAX_ID_LENGTH)] | None = None
    parameters: ProtocolParameters | None = None


_decode_json = msgspec.json.Decoder(RequestMessage).decode


def decode_request_message(text: bytes | memoryview) -> RequestMessage:
    try:
        try:
            return _decode_json(text)
        except msgspec.ValidationError:
            raise
        except msgspec.DecodeError:  # NaN is not valid JSON, but Python clients send it
            normalized = _TOKEN_PATTERN.sub(_replace_nan_with_null, text).removeprefix(BOM_UTF8)
            return _decode_json(normalized)
    except msgspec.ValidationError as error:
        path_match = re.search(r" - at `\$\.(.+)`$", str(error))
        message = f"this is not an inference request: {str(error)[-300:]}"
        raise InputError(message, path_match[1] if path_match else None) from None
    except RecursionError:
        raise InputError("the JSON is nested too deeply") from None
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        hint = _BINARY_DATA_HINT if "trailing characters" in str(error) else ""
        raise InputError(f"the request is not valid JSON: {error}{hint}") from None


def _replace_nan_with_null(token: re.Match[bytes]) -> bytes:
    return b"null" if token[0] == b"NaN" else token[0]
