from support.docs import read_code_blocks
from support.turns import run_single_turn
from support.upstream import open_model_server


async def test_documented_agents_run():
    async with open_model_server("Hello", "French", "Bonjour") as upstream:
        code = read_code_blocks("docs/models.md", "python")[0]
        assert "http://127.0.0.1:8080/v1" in code
        exec(code.replace("http://127.0.0.1:8080/v1", upstream.url), names := {})
        texts = [(await run_single_turn(names[agent])).text for agent in ("built_in", "mine")]
    assert texts == ["Hello", "Bonjour"]
    assert upstream.requests[2].json["messages"][0]["content"] == "Answer in French."
