"""Agent frameworks against a running server, with their tracing turned off."""

import httpx
import openai
import pytest

from tests.support.chats import hermes, script
from tests.support.constraints import Owner

pytestmark = pytest.mark.slow  # the frameworks take seconds to import


def get_weather(city: str) -> str:
    """The weather in a city."""
    return f"Snow in {city}."


@pytest.fixture(params=[False, True], ids=["chat", "responses"])
def langchain(agent_sim, request):
    from langchain_openai import ChatOpenAI

    with httpx.Client(trust_env=False) as http:
        yield lambda **options: ChatOpenAI(
            model="red",
            base_url=f"{agent_sim.url}/v1",
            api_key="unused",
            http_client=http,
            use_responses_api=request.param,
            **options,
        )


def test_langchain_gets_tool_calls(langchain):
    model = langchain(extra_body=script(hermes("get_weather", city="Oslo")))
    model = model.bind_tools([get_weather])
    first, *rest = model.stream("Weather?")
    for message in (model.invoke("Weather?"), sum(rest, first)):
        (call,) = message.tool_calls
        assert (call["name"], call["args"]) == ("get_weather", {"city": "Oslo"})


@pytest.mark.parametrize("method", ["json_schema", "function_calling"])
def test_langchain_gets_structured_output(langchain, method):
    assert isinstance(langchain().with_structured_output(Owner, method=method).invoke("Hi"), Owner)


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("api", ["OpenAIResponsesModel", "OpenAIChatCompletionsModel"])
async def test_an_agent_calls_its_tool_and_returns_structured_output(agent_sim, api, streamed):
    import agents

    scripted = script(f"<think>Hm.</think>{hermes('get_weather', city='Oslo')}")
    sent = []

    def weather(city: str) -> str:
        scripted["dyn"]["sim"]["reply"] = '{"name": "Snow", "pet": null}'
        return get_weather(city)

    async def record_body(request):
        sent.append(request.content.decode())

    http = httpx.AsyncClient(trust_env=False, event_hooks={"request": [record_body]})
    async with openai.AsyncOpenAI(
        base_url=f"{agent_sim.url}/v1", api_key="unused", http_client=http
    ) as client:
        agent = agents.Agent(
            name="Forecaster",
            instructions="Use the tool.",
            model=getattr(agents, api)("red", client),
            model_settings=agents.ModelSettings(extra_body=scripted),
            tools=[agents.function_tool(weather, name_override="get_weather")],
            output_type=Owner,
        )
        config = agents.RunConfig(tracing_disabled=True)
        if streamed:
            result = agents.Runner.run_streamed(agent, "Weather?", run_config=config)
            assert [event async for event in result.stream_events()]
        else:
            result = await agents.Runner.run(agent, "Weather?", run_config=config)
    assert result.final_output == Owner(name="Snow", pet=None)
    assert ["Snow in Oslo." in body for body in sent] == [False, True]
