"""Checks the JSON kernels against the reference decoder."""

import asyncio
import gc
import json
import random
import struct
import weakref

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fuzzyserve.codecs.json import ExampleDecoder, decode_example_reference
from fuzzyserve.codecs.kernels.decode import LINE_BLANK, LINE_PARSED, SPAN_STATE
from fuzzyserve.codecs.labeled_json import LabeledExampleDecoder
from fuzzyserve.errors import LineError
from fuzzyserve.http.batch_input import iter_line_chunks
from ruleengine import InputError
from ruleengine.core.manifest import Manifest
from tests.support.datasets import load_json_classifier

WORDS = ["north", "a longer category name", "grün", 'say "hi"\n', "", "日本", "true"]
MANIFEST = load_json_classifier(
    {
        "features": [
            {"name": "load", "labels": {"low": 0}},
            {"name": 'wörd "w"', "categories": WORDS},
            {"name": "bit", "categories": [0, 1]},
            {"name": "mixed", "categories": [True, 1, "1"]},
        ],
        "inputs": ["unused", "load", 'wörd "w"', "bit", "mixed"],
    }
).model_.manifest
DECODER = ExampleDecoder(MANIFEST)

scalars = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=12)
json_values = st.recursive(scalars, lambda inner: st.lists(inner, max_size=2), max_leaves=3)
values = st.tuples(
    scalars,
    st.none() | st.integers(-(10**20), 10**20) | st.floats(allow_nan=False, allow_infinity=False),
    st.none() | st.sampled_from(WORDS) | st.text(max_size=20),
    st.sampled_from([0, 1, 1.0, 7, None]),
    st.sampled_from([True, False, 1, "1", "2", None]),
)


@st.composite
def example_lines(draw):
    features = list(draw(values))
    if draw(st.integers(0, 9)) == 0:
        features[draw(st.integers(0, 4))] = draw(json_values)
    if draw(st.booleans()):
        features = dict(draw(st.permutations(list(zip(MANIFEST.inputs, features, strict=True)))))
    extras = draw(st.dictionaries(st.sampled_from(["id", "note"]), json_values))
    example = dict(draw(st.permutations([("features", features), *extras.items()])))
    separators = draw(st.sampled_from([(",", ":"), (", ", ": "), (" \t,", " :\r")]))
    return json.dumps(example, ensure_ascii=draw(st.booleans()), separators=separators).encode()


def decode_with_reference(text):
    try:
        row, identifier, _ = decode_example_reference(MANIFEST, text)
    except InputError as error:
        return str(error)
    return repr([value + 0.0 for value in row]), identifier and json.loads(identifier)


def assert_matches_reference(texts):
    batch = DECODER.decode_lines(b"\n".join(texts) + b"\n", len(texts))
    source = batch.text
    row = np.zeros((1, 4))
    decode_single = DECODER.bind_row_buffer(row)
    for line, (text, (state, start, end)) in enumerate(
        zip(texts, batch.spans[:, :3].tolist(), strict=True)
    ):
        try:
            identifier = decode_single(text)
            single = repr((row[0] + 0.0).tolist()), identifier and json.loads(identifier)
        except InputError as error:
            single = str(error)
        assert single == decode_with_reference(text), text
        if state == LINE_PARSED:
            identifier = source[start:end] and json.loads(source[start:end])
            assert (repr((batch.rows[line] + 0.0).tolist()), identifier) == single, text
        elif state == LINE_BLANK:
            assert not text.strip()
        else:
            assert str(batch.errors[line]) == single, text


@settings(max_examples=400)
@given(st.lists(example_lines(), min_size=1, max_size=4))
def test_kernel_matches_reference_on_generated_examples(texts):
    assert_matches_reference(texts)


def test_kernel_matches_reference_on_category_spellings():
    rng = random.Random(0)
    texts = []
    words = [*WORDS, "n/a", "?", "null", "7", "2020-01-31", "St. John", "new", "-"]
    manifest_words = ["7", "2020-01-31 00:00", "St. John", "Ab", "aB"]
    feature = MANIFEST.features[1].copy_with(categories=(*WORDS, *manifest_words))
    manifest = Manifest(kind="", features=(feature,), classes=())
    for _ in range(5000):
        word = "".join(rng.choice([char, char.upper()]) for char in rng.choice([*words, "ab"]))
        word = word.replace(" ", rng.choice([" ", "  ", "\t"]))
        word = rng.choice(["", " ", "  "]) + word + rng.choice(["", "", " ", ".", ". ", ".0", "x"])
        texts.append(json.dumps({"features": [word]}, ensure_ascii=rng.random() < 0.5).encode())
    decoder = ExampleDecoder(manifest)
    rows = decoder.decode_lines(b"\n".join(texts), len(texts)).rows
    np.testing.assert_array_equal(
        rows, [decode_example_reference(manifest, text)[0] for text in texts]
    )
    rows, spans = decoder.scan_lines(b'{"features": [" A  Longer category NAME "]}', 1)
    assert (spans[0, SPAN_STATE], rows[0, 0]) == (LINE_PARSED, 1)


def test_kernel_matches_reference_on_corrupt_examples():
    rng = random.Random(0)
    valid_lines = [
        b'{"id":"a","features":[null,-12.5e-1,"north",1,true],"x":1.0e2}',
        rb'{"features": {"load": 0.25, "w\u00f6rd \"w\"": "x", "bit": 0, "mixed": "1"}, "id": -7}',
    ]
    texts = []
    for _ in range(30_000):
        text = bytearray(rng.choice(valid_lines))
        for _ in range(rng.randint(1, 2)):
            index = rng.randrange(len(text))
            new = rng.choices(
                b'{}[]:,"\\ -+.eE0019tfnu\x00\x0c\x1f\x7f\xc3\xff', k=rng.randint(0, 2)
            )
            text[index : index + rng.choice([0, 1, 1, 2, 99])] = new
            text += b" " * (not text)
        texts.append(bytes(text))
    assert_matches_reference(texts)


def test_kernel_rounds_numbers_correctly_and_rarely_falls_back():
    rng = random.Random(0)
    typical = [repr(rng.gauss(0, 1) * 10 ** rng.randint(0, 6)) for _ in range(50_000)]
    unusual = [
        f"{rng.randrange(10 ** rng.randint(1, 21))}e{rng.randint(-30, 30)}" for _ in range(20_000)
    ]
    unusual += [repr(struct.unpack("d", rng.randbytes(7) + b"\x3e")[0]) for _ in range(5000)]
    unusual += [
        f"{2**53 + 2 * half + 1}.{zeros}" for half in range(99) for zeros in ("0", "00", "01")
    ]
    for numbers in (unusual, typical):
        text = "".join(
            f'{{"features":[0,{number},"north",0,true]}}\n' for number in numbers
        ).encode()
        batch = DECODER.decode_lines(text, len(numbers))
        assert (batch.spans[:, SPAN_STATE] == LINE_PARSED).all()
        assert batch.rows[:, 0].tolist() == list(map(float, numbers))
    assert (batch.spans[:, 1] == 0).mean() > 0.999  # spans of fallback lines point past the text


@pytest.mark.parametrize("seed", range(60))
def test_line_chunks_are_independent_of_byte_fragmentation(seed):
    rng = random.Random(seed)
    sent_lines = [b"x" * rng.choice([0, 1, 9, 10, 11, 35]) for _ in range(40)] + [
        b"y" * rng.randint(1, 12)
    ]
    stream = b"\n".join(sent_lines) + b"\n" * (seed % 2)

    async def iter_chunks():
        rest = stream
        while rest:
            size = rng.choice([0, 1, 3, 20, len(stream)])
            yield rest[:size]
            rest = rest[size:]

    async def collect_chunks():
        return [
            line_chunk
            async for line_chunk in iter_line_chunks(iter_chunks(), max_line_bytes=10, max_lines=3)
        ]

    received = []
    for line_chunk in asyncio.run(collect_chunks()):
        assert line_chunk.first_line_number == len(received) + 1
        received += [None] if line_chunk.text is None else line_chunk.text.splitlines()
        assert len(received) + 1 - line_chunk.first_line_number == line_chunk.line_count <= 3
    assert received == [line if len(line) <= 10 else None for line in sent_lines]


def test_kernel_matches_reference_on_bit_strings():
    categories = {"bit": [0, 1], "flag": [True], "word": ["yes", "no"], "sign": [-1, 1]}
    features = [{"name": name, "categories": values} for name, values in categories.items()]
    document = {"features": features, "inputs": ["bit", "unused", "flag", "word", "sign"]}
    manifest = load_json_classifier(document).model_.manifest
    rng = random.Random(0)
    decoder = ExampleDecoder(manifest)
    assert decode_example_reference(manifest, b'{"features": "1?110"}')[0] == [1, 0, 0, -1]
    for _ in range(2000):
        digits = "".join(rng.choices('01?2"', [9, 9, 3, 1, 1], k=rng.choice([0, 4, 5, 5, 5, 6])))
        text = b'{"features": "%b"}' % digits.encode()
        rows, spans = decoder.scan_lines(text, 1)
        if spans[0, SPAN_STATE] == LINE_PARSED:
            assert repr(rows[0].tolist()) == repr(decode_example_reference(manifest, text)[0])
        else:
            with pytest.raises(InputError):
                decode_example_reference(manifest, text)


@settings(max_examples=300)
@given(st.data(), st.booleans())
def test_labeled_fast_path_matches_general_encoding(data, missing):
    features = tuple(feature.copy_with(missing=missing) for feature in MANIFEST.features)
    decoder = LabeledExampleDecoder(MANIFEST.copy_with(features=features, classes=("ok", "alert")))
    typical = [[0], [0, 2.5], WORDS, [0, 1], [True, "1"], ["ok", "alert"]]
    unusual = [[0], [None, 1e305], [None, "new"], [None, 7], [None, False], [None, "new", 1]]
    rows = data.draw(st.lists(st.tuples(*map(st.sampled_from, typical)).map(list), min_size=1))
    for index in data.draw(st.lists(st.integers(1, 5), max_size=2)):
        rows[-1][index] = data.draw(st.sampled_from(unusual[index]))
    text = "\n".join(json.dumps({"features": row[:-1], "class": row[-1]}) for row in rows).encode()

    def decode_examples(manifest):
        try:
            (extended_manifest, *arrays), starts = decoder.decode_lines(text, manifest)
        except LineError as error:
            return str(error)
        return extended_manifest.model_dump(), [array.tobytes() for array in (*arrays, starts)]

    # A copy of the manifest disables the fast path.
    assert decode_examples(decoder.manifest) == decode_examples(decoder.manifest.copy_with())


def test_invalid_lines_are_freed_without_garbage_collection():
    gc.disable()
    try:
        lines = DECODER.decode_lines(b'{\n{"features": {"load": "high"}}\n', 2)
        assert len(lines.errors) == 2
        reference = weakref.ref(lines)
        del lines
        assert reference() is None
    finally:
        gc.enable()
