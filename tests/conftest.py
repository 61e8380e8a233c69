"""Applies markers by path and by fixture. A test may also declare its own markers."""

import pytest

_MARKER_BY_FIXTURE = {"browser": "browser", "node": "node"}
# The name of a module, or of a directory at any depth.
_MARKER_BY_NAME = {
    "test_react_page": "browser",
    "test_conformance": "node",
    "test_sdk": "node",
    "test_frameworks": "frameworks",
    "frameworks": "frameworks",
    "test_benchmarks": "slow",
    "test_chaos": "slow",
    "test_crashes": "slow",
    "test_processes": "slow",
}
_NOT_CORE = {"browser", "node", "frameworks", "slow"}
# Path prefixes under tests/. Python 3.13 gets a later Quart, and differs in asyncio, annotations,
# ssl and sqlite3.
_PYTHON_VERSION_PATHS = (
    "agents/asyncio/",
    "agents/tools/",
    "models/http/",
    "server/",
    "stores/sqlite/test_migration",
    "stores/sqlite/test_store",
    "web/protocols/native/",
    "web/test_access_control",
)
_PATHS_BY_VERSION_MARKER = {
    "python_version": _PYTHON_VERSION_PATHS,
    # The tests that exercise each dependency most directly.
    "dependency_version": (
        *_PYTHON_VERSION_PATHS,
        "agents/mcp/",
        "agents/test_spans",
        "cli/test_agent_options",
        "session/",
        "stores/test_contract",
        "test_release_0_1_0",
        "web/protocols/mcp/",
        "web/static/page/test_routes",
        "web/test_operations",
    ),
}


@pytest.hookimpl(tryfirst=True)  # before -m deselects
def pytest_collection_modifyitems(config, items):
    for item in items:
        names = set(item.path.relative_to(config.rootpath).with_suffix("").parts)
        markers = {_MARKER_BY_NAME.get(name) for name in names}
        markers |= {_MARKER_BY_FIXTURE.get(name) for name in item.fixturenames}
        for marker in markers - {None}:
            item.add_marker(marker)
        # Only core tests are repeated on other versions.
        if not any(marker.name in _NOT_CORE for marker in item.iter_markers()):
            item.add_marker("core")
            path = item.path.relative_to(config.rootpath / "tests").as_posix()
            for marker, prefixes in _PATHS_BY_VERSION_MARKER.items():
                if path.startswith(prefixes):
                    item.add_marker(marker)
