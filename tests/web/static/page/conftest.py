import contextlib

import pytest

from support.browser import open_browser, open_context
from support.chat_page import ChatPage
from support.server import open_test_server
from support.threaded_server import enter_in_thread, open_threaded_server


@pytest.fixture(scope="module")
def browser():
    with open_browser() as browser:
        yield browser


@pytest.fixture
def exit_stack():
    with contextlib.ExitStack() as exit_stack:
        yield exit_stack


@pytest.fixture
def context(browser, exit_stack):
    """A browser context. It depends on `exit_stack`, so that it closes before the servers."""
    with open_context(browser) as context:
        yield context


@pytest.fixture
def start_server(exit_stack):
    """A function that starts a server whose model returns `replies`."""
    return lambda *replies, **options: exit_stack.enter_context(
        open_threaded_server(*replies, **options)
    )


@pytest.fixture
def serve_agent(exit_stack):
    """A function that starts a server for `agent`, and returns its URL."""
    return lambda agent, **options: (
        exit_stack.enter_context(enter_in_thread(open_test_server(agent, **options))).url
    )


@pytest.fixture
def open_chat(context):
    return lambda url: ChatPage(context, url)
