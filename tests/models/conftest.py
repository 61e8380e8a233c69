import os

import pytest

from trioflux.models import AnthropicModel, OpenAIModel


@pytest.fixture(autouse=True)
def clear_key_and_proxy_variables(monkeypatch):
    for name in list(os.environ):
        if name.upper().endswith(("_API_KEY", "_MODEL_KEY", "_PROXY")):
            monkeypatch.delenv(name)


@pytest.fixture(params=[OpenAIModel, AnthropicModel])
def api(request):
    return request.param
