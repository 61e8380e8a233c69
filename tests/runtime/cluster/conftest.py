import pytest

from support.postgres_server import create_database
from support.redis_server import RedisServer


@pytest.fixture
def redis():
    with RedisServer() as server:
        yield server


@pytest.fixture(params=["redis", "postgres"])
def shared_store(request):
    with RedisServer() if request.param == "redis" else create_database() as server:
        yield server
