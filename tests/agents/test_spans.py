from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from support.turns import open_test_session
from support.upstream import Call, Error
from trioflux import ToolError, tool


async def test_model_calls_and_tools_are_traced_without_their_text(monkeypatch):
    provider, exporter = TracerProvider(shutdown_on_exit=False), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    monkeypatch.setattr(trace, "get_tracer_provider", lambda: provider)

    @tool
    async def find(text: str):
        raise ToolError(text)

    async with open_test_session(
        Call("find", {"text": "private"}), Error("private"), tools=[find]
    ) as chat:
        await chat.send_message("private")
    *inner, turn = exporter.get_finished_spans()
    assert [(span.name, span.attributes.get("error.type")) for span in inner] == [
        ("chat m", None),
        ("execute_tool find", "ToolError"),
        ("chat m", "UpstreamError"),
    ]
    assert {span.parent.span_id for span in inner} == {turn.context.span_id}
    assert inner[0].attributes["gen_ai.usage.input_tokens"] == 10
    assert inner[0].kind is trace.SpanKind.CLIENT
    assert inner[0].attributes["gen_ai.provider.name"] == "openai"
    assert "private" not in "".join(span.to_json() for span in inner)
