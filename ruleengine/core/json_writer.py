"""Assembles JSON text with the kernels of `kernels/json_tokens.py`."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import accumulate

import numpy as np
from msgspec.json import encode

from ruleengine.core.kernels.json_tokens import (
    FLOAT_KIND,
    FRAGMENT_KIND,
    OUTPUT_TOO_SMALL,
    TokenBuffers,
    pack_token_buffers,
    write_tokens,
)
from ruleengine.jit.compile import bind_kernel
from ruleengine.jit.hashing import allocate_slots
from ruleengine.utils.pool import ObjectPool
from ruleengine.utils.typing import Int64Array, UInt8Array

_MAX_CACHED_FRAGMENTS = 1 << 15
_INITIAL_BYTES = 1 << 12
_TOKEN_BUFFER_SIZE = 1 << 14  # unless one row can have more tokens

type TokenKernel = Callable[..., int]  # fills a token buffer, and returns the token count


def escape_text(text: str) -> bytes:
    """Return `text` as a part of a JSON string."""
    return encode(text)[1:-1]


class TokenWriter:
    """Owns the buffer `tokens` and a bounded cache of fragments. Not thread-safe.

    `literals` are the first fragments. `format_token` takes the kind and value of a custom token.
    """

    def __init__(
        self,
        literals: Sequence[bytes],
        format_token: Callable[[int, int], bytes],
        max_token_count: int,
    ) -> None:
        self.tokens = np.empty((max_token_count, 2), np.int64)
        self._literals = literals
        self._format_token = format_token
        capacity = _MAX_CACHED_FRAGMENTS + max_token_count
        buffers = TokenBuffers(
            tokens=self.tokens,
            keys=np.empty((capacity, 2), np.int64),
            slots=allocate_slots(capacity),
            text=np.empty(_INITIAL_BYTES, np.uint8),
            offsets=np.empty(capacity + 1, np.int64),
            output=np.empty(_INITIAL_BYTES, np.uint8),
        )
        self._bind_buffers(buffers)
        self._reset_fragments()

    def _bind_buffers(self, buffers: TokenBuffers) -> None:
        self._buffers = buffers
        self._output_view = buffers.output.data  # it is sliced faster than the array
        self._write_tokens = bind_kernel(write_tokens, pack_token_buffers(buffers), 0, 0)

    def _reset_fragments(self) -> None:
        self._fragment_count = self._buffers.offsets[0] = 0
        self._append_fragments(self._literals)

    def _append_fragments(self, fragments: Sequence[bytes]) -> None:
        offsets = self._buffers.offsets[self._fragment_count :][: len(fragments) + 1]
        offsets[1:] = offsets[0] + np.cumsum(list(map(len, fragments)))
        if offsets[-1] > len(text := self._buffers.text):
            text = np.resize(text, 2 * offsets[-1])
            self._bind_buffers(self._buffers._replace(text=text))
        text[offsets[0] : offsets[-1]] = np.frombuffer(b"".join(fragments), np.uint8)
        self._fragment_count += len(fragments)

    def _format_fragment(self, kind: int, value: int) -> bytes:
        if kind == FLOAT_KIND:
            return encode(np.int64(value).view(np.float64).item())
        return self._format_token(kind, value)

    def write_json(self, token_count: int) -> bytes:
        """Return the text of the first `token_count` tokens. After an error, discard the writer."""
        if self._fragment_count > _MAX_CACHED_FRAGMENTS:
            self._buffers.slots.fill(0)
            self._reset_fragments()
        while (size := self._write_tokens(token_count, self._fragment_count)) < 0:
            if size == OUTPUT_TOO_SMALL:
                output = np.empty(4 * len(self._output_view), np.uint8)
                self._bind_buffers(self._buffers._replace(output=output))
            else:
                new_keys = self._buffers.keys[self._fragment_count :][: OUTPUT_TOO_SMALL - size]
                self._append_fragments([self._format_fragment(*key) for key in new_keys.tolist()])
        return self._output_view[:size].tobytes()


class TokenEncoder:
    """Runs a kernel that writes tokens, and returns their text. Thread-safe.

    `bind_token_kernel` takes a token buffer and the arguments of a first call. `max_row_tokens` is
    an upper bound for any row. The other parameters are those of `TokenWriter`.
    """

    def __init__(
        self,
        literals: Sequence[bytes],
        format_token: Callable[[int, int], bytes],
        bind_token_kernel: Callable[[Int64Array, Sequence[object]], TokenKernel],
        max_row_tokens: int,
    ) -> None:
        self._max_token_count = max(_TOKEN_BUFFER_SIZE, max_row_tokens)
        self._create_writer = partial(TokenWriter, literals, format_token, self._max_token_count)
        self._bind_token_kernel = bind_token_kernel
        self._workspaces = ObjectPool[tuple[TokenKernel, TokenWriter]]()

    def _create_workspace(self, args: Sequence[object]) -> tuple[TokenKernel, TokenWriter]:
        writer = self._create_writer()
        return self._bind_token_kernel(writer.tokens, args), writer

    def iter_chunks(self, row_count: int, max_row_tokens: int) -> Iterator[slice]:
        """Yield the ranges of rows whose tokens fit the buffer."""
        chunk_size = self._max_token_count // max_row_tokens
        return (slice(start, start + chunk_size) for start in range(0, row_count, chunk_size))

    def encode_chunk(self, *args: object) -> bytes:
        """`args` go to the kernel, which checks neither their types nor their bounds."""
        run_kernel, writer = workspace = self._workspaces.acquire(
            lambda: self._create_workspace(args)
        )
        text = writer.write_json(run_kernel(*args))
        self._workspaces.release(workspace)
        return text


class SpanTable:
    """Numbers the spans of several texts, so that NumPy can arrange them."""

    def __init__(self) -> None:
        self._texts: list[UInt8Array] = []
        self._spans: list[Int64Array] = []
        self._byte_count = self._span_count = 0

    def add_spans(self, text: bytes, starts: Int64Array, ends: Int64Array) -> Int64Array:
        """Return the index of each span."""
        self._texts.append(np.frombuffer(text, np.uint8))
        self._spans.append(np.column_stack([starts, ends]) + self._byte_count)
        self._byte_count += len(text)
        self._span_count += len(starts)
        return np.arange(self._span_count - len(starts), self._span_count)

    def add_fragments(self, fragments: Sequence[bytes]) -> Int64Array:
        offsets = np.array([0, *accumulate(map(len, fragments))])
        return self.add_spans(b"".join(fragments), offsets[:-1], offsets[1:])

    def concatenate_spans(self, indices: Int64Array) -> memoryview:
        spans = np.concatenate(self._spans)
        output = np.empty((spans[:, 1] - spans[:, 0])[indices].sum(), np.uint8)
        tokens = np.full((len(indices), 2), FRAGMENT_KIND)
        tokens[:, 1] = 2 * indices  # in the flattened spans, every other fragment is a span
        text = np.concatenate(self._texts)
        buffers = TokenBuffers(tokens, tokens[:0], indices[:0], text, spans.ravel(), output)
        write_tokens(pack_token_buffers(buffers), len(tokens), 0)
        return output.data
