import sys

import pytest
from hypothesis import settings
from numba.extending import is_jitted

from tests.support.processes import RedisProcess, ServerProcess, forget_deleted_models

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def check_one_signature_per_kernel():
    """A second signature costs users another compilation, and can corrupt numba's cache."""
    yield
    packages = ("ruleengine.", "fuzzyserve.")
    modules = [module for name, module in list(sys.modules.items()) if name.startswith(packages)]
    values = (value for module in modules for value in list(vars(module).values()))
    kernels = {value for value in values if is_jitted(value) and value.stats.cache_path}
    overloaded = [kernel for kernel in kernels if len(kernel.signatures) > 1]
    assert not {kernel.__name__: kernel.signatures for kernel in overloaded}


@pytest.fixture
def redis_server(tmp_path):
    with RedisProcess(
        tmp_path / "redis", "--appendonly", "yes", "--appendfsync", "always"
    ) as process:
        yield process


@pytest.fixture(scope="session")
def shared_redis(tmp_path_factory):
    with RedisProcess(tmp_path_factory.mktemp("redis")) as process:
        yield process


@pytest.fixture(scope="session")
def shared_server(tmp_path_factory, shared_redis):
    directory = tmp_path_factory.mktemp("server")
    limits = {"max_example_bytes": 100_000, "max_model_bytes": 10_000_000, "keep_versions": 3}
    limits["max_update_bytes"] = 1_000_000
    with ServerProcess(directory, redis_url=shared_redis.url, **limits) as process:
        kernels_at_start = process.list_compiled_kernels()
        yield process
    assert "Traceback" not in process.log_path.read_text()
    assert process.list_compiled_kernels() == kernels_at_start


@pytest.fixture
def server(shared_server, shared_redis):
    """The shared server, with no models."""
    yield shared_server
    shared_server.delete_models()
    forget_deleted_models(shared_redis.client)
