"""Plain Pydantic AI. It stores nothing, so a run that is killed is lost."""

from contextlib import asynccontextmanager

from pydantic_ai import Agent, PartDeltaEvent, PartStartEvent, TextPart, TextPartDelta, UsageLimits
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

from . import workload


def text_of(event):
    match event:
        case PartStartEvent(part=TextPart(content=text)) | PartDeltaEvent(delta=TextPartDelta(content_delta=text)):
            return text
    return ""


@asynccontextmanager
async def contender():
    model = OpenAIChatModel("scripted", provider=OpenAIProvider(base_url=workload.BASE_URL))
    agent = Agent(model, name="bench", tools=[workload.step])

    async def run(run_id, prompt, show=None):
        async def drain(context, events):  # with a handler the agent streams, as the other contenders do
            async for event in events:
                if show:
                    show(text_of(event))

        limits = UsageLimits(request_limit=None)
        return (await agent.run(prompt, usage_limits=limits, event_stream_handler=drain)).output

    async def resume(run_id, prompt):
        return None

    def follow(run_id, prompt):
        return workload.shown_by(lambda show: run(run_id, prompt, show))

    yield run, resume, follow


if __name__ == "__main__":
    workload.main(contender)
