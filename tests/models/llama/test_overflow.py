import pytest

from backstay import Agent, Compaction, Model, Runtime
from backstay.events import AttemptFailed
from backstay.testing import ScriptedModel
from tests.context.windows import notes, prose
from tests.models.llama.server import llama_url  # noqa: F401


@pytest.mark.long
@pytest.mark.parametrize(("provider", "path"), [("openai-chat", "/v1"), ("openai", "/v1"), ("anthropic", "")])
def test_a_real_overflow_teaches_the_window_and_is_recovered_from(llama_url, store, provider, path):  # noqa: F811
    model = Model(f"{provider}:smol", base_url=llama_url + path, temperature=0, max_output_tokens=64)
    # The real model is too small to end a summary.
    compaction = Compaction(model=ScriptedModel(["They talked about boats."]), recall=False, keep=100)
    agent = Agent("talker", model=model, compaction=compaction)
    history = [{"role": ("user", "assistant")[n % 2], "content": prose(1000, n)} for n in range(14)]
    with Runtime(store) as rt:
        thread = rt.create_thread(history=history)
        run = rt.run(agent, "What is the capital of France? Answer in one word.", thread=thread)
        assert run.status == "completed" and "Paris" in run.output, run.message
        (refusal,) = (event for event in rt.events(run.id) if isinstance(event, AttemptFailed))
        assert refusal.reason == "context_overflow" and notes(rt, run, "compacted")
        assert rt.prompt(run.id).input_tokens < 2048 and len(rt.messages(thread)) == 16
        assert '"windows":{"' + model.name + '":[0,2048]}' in rt.export(thread)
