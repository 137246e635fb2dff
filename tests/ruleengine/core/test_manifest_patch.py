"""Manifest patches, against manifests that are rebuilt from plain JSON."""

import json
import random
from functools import reduce
from operator import or_

import pytest

from ruleengine.core.changes import parse_manifest
from ruleengine.core.features import CategoricalFeature
from ruleengine.core.manifest_patch import apply_manifest_patch, compute_manifest_patch
from ruleengine.core.warmup import WARMUP_MANIFEST
from ruleengine.utils.errors import ModelFormatError


def make_manifest(category_count):
    categories = tuple(f"user-{index}" for index in range(category_count))
    feature = CategoricalFeature(name="user", categories=categories, rare_counts=((1, 3),))
    return WARMUP_MANIFEST.copy_with(features=(*WARMUP_MANIFEST.features, feature))


def edit_document(rng, document, step):
    """Make one of the changes that learning or configuration can make."""
    load, _, user = document["features"]
    categories, counts = user["categories"], dict(user["rare_counts"])
    index = rng.randrange(len(categories))
    match rng.randrange(8):
        case 0:
            document["classes"].append(rng.choice([f"é/{step}", step + 0.0]))
        case 1:
            rng.choice([load, user])["missing"] = True
        case 2:
            user["groups"].append([[index], rng.random() < 0.5, user["missing"]])
            load["groups"].append([0, rng.randrange(3), False])
        case 3:
            keys = rng.sample(["forgetting", "max_rules", "learning"], rng.randrange(4))
            document["settings"] = {key: rng.choice([1, 1.0, True, {"a": 0.1}]) for key in keys}
        case 4:
            counts[len(categories)] = rng.choice([1, None])
            categories.append(rng.choice([f'"new"\n{step}', step, step + 0.5]))
        case 5:
            categories[index], counts[index] = f"replacement-{step}", 0
            user["eviction"] = [0, index + 1]
        case _:
            counts[rng.choice([*counts, index])] = rng.choice([None, 2, 4])
    user["rare_counts"] = sorted(item for item in counts.items() if item[1] is not None)


@pytest.mark.parametrize("category_count", [3, 1020, 2500])
@pytest.mark.parametrize("seed", range(3))
def test_merged_patch_equals_patches_in_turn(category_count, seed):
    rng = random.Random(seed)
    base = follower = make_manifest(category_count)
    document = json.loads(base.model_dump_json())
    patches = []
    for step in range(80):
        edit_document(rng, document, step)
        expected = parse_manifest(json.dumps(document).encode())
        patches.append(compute_manifest_patch(follower, expected))
        assert len(patches[-1]) <= 3
        previous, follower = follower, apply_manifest_patch(follower, patches[-1])
        assert follower == expected
        assert follower.model_dump_json() == expected.model_dump_json()
        assert follower.is_extension_of(previous)
        assert compute_manifest_patch(previous, follower) == patches[-1]

    items = list(reduce(or_, patches).items())
    rng.shuffle(items)
    assert apply_manifest_patch(base, dict(items)).model_dump_json() == follower.model_dump_json()
    assert base == make_manifest(category_count)


def test_endless_evictions_reuse_paths():
    manifest, merged = make_manifest(10), {}
    for step in range(200):
        patch = {
            f"features/2/categories/{step % 10}": f'"new-{step}"',
            f"features/2/rare_counts/{step % 10}": "1",
            "features/2/eviction": f"[0,{step % 10 + 1}]",
        }
        previous, manifest = manifest, apply_manifest_patch(manifest, patch)
        merged |= compute_manifest_patch(previous, manifest)
    assert len(merged) == 21


def test_replacing_permanent_category_is_no_extension():
    base = apply_manifest_patch(make_manifest(10), {"features/2/eviction": "[5,5]"})
    for index in (4, 5):
        manifest = apply_manifest_patch(base, {f"features/2/categories/{index}": '"new"'})
        assert manifest.is_extension_of(base) == (index == 5)


@pytest.mark.parametrize(
    ("path", "text"),
    [
        ("", "1"),
        ("colour", "1"),
        ("features", "[]"),
        ("features/2", "{}"),
        ("features/3/missing", "true"),
        ("features/2/missing", "{"),
        ("features/2/missing/0", "true"),
        ("features/2/colour", "1"),
        ("features/2/categories", "[]"),
        ("features/2/categories/4", '"gap"'),
        ("features/2/categories/03", '"new"'),
        ("features/2/categories/3", '"user-0"'),
        ("features/2/categories/3", "null"),
        ("features/2/categories/3", "NaN"),
        ("features/0/categories/0", '"new"'),
        ("features/2/rare_counts/3", "1"),
        ("features/2/rare_counts/0", '"1"'),
        ("features/2/groups/0", "[[3],false,false]"),
        ("features/2/eviction", "[2,4]"),
        ("categories/0", '"new"'),
        ("classes/2", '"ok"'),
        ("classes/3", '"gap"'),
    ],
)
def test_invalid_patch_raises_format_error(path, text):
    with pytest.raises(ModelFormatError):
        apply_manifest_patch(make_manifest(3), {path: text})
