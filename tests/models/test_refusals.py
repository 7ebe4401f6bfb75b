"""What a provider refuses is left out, and the request is sent again. The refusals follow the providers' wordings."""

import base64
import io
import json
import random
import re

import PIL.Image
import pytest

from backstay import Agent, AsyncRuntime, Model, tool
from backstay.context.window import stated_window
from backstay.core.endpoint import Request, ToolSpec
from backstay.core.errors import ContextOverflow
from backstay.core.messages import AssistantMessage, Call, Image, Reasoning, Text, ToolResult, UserMessage
from backstay.models import media
from backstay.models.negotiation import MAX_RESENDS
from tests.models.server import error, says, sse
from tests.models.test_documents import PDF
from tests.models.test_requests import HI, PICTURE, TOOLS, body, signed_turn
from tests.models.test_transport import failure


def refusing(name, is_refused, words, status=400, **fields):
    """A server that refuses each request whose JSON text is so, and otherwise says hello."""
    return lambda sent: error(status, words, **fields) if is_refused(json.dumps(sent)) else says(name.partition(":")[0])


def holding(piece):
    return lambda text: piece in text


@pytest.mark.parametrize(
    ("name", "settings", "piece", "words"),
    [
        ("openai:new", {"temperature": 0}, "temperature", "Unsupported parameter: 'temperature' is not supported."),
        (
            "openai:new",
            {"reasoning": "off"},
            "effort",
            "Unsupported value: 'reasoning.effort' does not support 'none'.",
        ),
        ("openai:new", {"reasoning": "low"}, "summary", "You must be verified to generate reasoning summaries."),
        ("openai:new", {}, "include", "Encrypted content is not supported with this model."),
        (
            "anthropic:new",
            {"reasoning": "off"},
            "thinking",
            '"thinking.type.disabled" is not supported for this model.',
        ),
        ("anthropic:claude-opus-5", {"reasoning": "low"}, "display", "thinking.adaptive.display: Extra inputs"),
        ("anthropic:claude-opus-5", {"reasoning": "low"}, "output_config", "It does not support the effort parameter."),
        ("anthropic:new", {}, "cache_control", "cache_control: Extra inputs are not permitted"),
        ("google:new", {"reasoning": "off"}, "thinkingConfig", "Thinking level MINIMAL is not supported."),
        ("google:new", {"temperature": 1}, "temperature", "Unable to submit request: temperature is not supported."),
        ("openrouter:a/new", {"reasoning": "off"}, "effort", "Reasoning is mandatory for this endpoint."),
        ("ollama:new", {"reasoning": "low"}, "reasoning_effort", '"new" does not support thinking'),
        ("openai:new", {"reasoning": "off"}, "effort", "Unsupported value: 'none' is not supported with this model."),
        ("openai:new", {}, '"stream": true', "Your organization must be verified to stream this model."),
        ("groq:new", {}, "stream_options", "Unrecognized request argument supplied: stream_options"),
    ],
)
async def test_a_refused_setting_is_left_out_from_then_on(rig, caplog, name, settings, piece, words):
    for _ in range(2):
        await rig.ask(refusing(name, holding(piece), words), name=name, request=Request("Be brief.", [HI]), **settings)
    first, second, third = (seen.body for seen in rig.server.requests)
    assert second == third and sum(first[field] != second.get(field) for field in first if field != "system") == 1
    assert caplog.text.count("is left out") == 1


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"options": {"temperature": 0}}, "Unsupported parameter: 'temperature'."),
        ({"options": {"service_tier": "flex"}}, "Unsupported parameter: 'service_tier'."),
        ({}, "Unsupported parameter: 'store'."),
        ({"max_output_tokens": 500}, "Unsupported parameter: 'max_output_tokens'."),
    ],
)
async def test_options_privacy_and_the_output_limit_are_never_conceded(rig, settings, words):
    caught = await failure(rig.ask(error(400, words), name="openai:m", **settings))
    assert words in str(caught) and caught.refused and len(rig.server.requests) == 1


async def test_a_server_that_cannot_stream_gets_no_stream_options(rig):
    await rig.ask(refusing("", holding('"stream'), "Cannot use tools with stream"), name="groq:m")
    assert len(rig.server.requests) == 2


@pytest.mark.parametrize(
    ("name", "piece", "words"),
    [
        ("openai", '"format"', "Invalid parameter: 'text.format' of type 'json_schema' is not supported."),
        ("groq", "response_format", "This response_format type is unavailable now"),
        ("anthropic", "output_config", "This model does not support output format."),
        ("google", "responseMimeType", "JSON mode is not enabled for this model"),
    ],
)
async def test_a_refused_schema_mode_gives_way_to_the_schema_in_words(rig, name, piece, words):
    request = Request("Be brief.", [HI], (), {"type": "object", "properties": {"city": {"type": "string"}}})
    for _ in range(2):
        await rig.ask(refusing(name, holding(piece), words), name=f"{name}:m", request=request)
    assert len(rig.server.requests) == 3
    assert re.search("Be brief.*follows this JSON Schema.*city", json.dumps(rig.sent))


@pytest.mark.parametrize(
    ("name", "status", "words"),
    [
        ("google", 400, "Developer instruction is not enabled for this model"),
        ("groq", 400, "Unsupported value: 'messages[0].role' does not support 'system' with this model."),
        ("groq", 500, "System role not supported"),
    ],
)
async def test_refused_instructions_open_the_first_user_message(rig, name, status, words):
    answer = refusing(name, holding('"system'), words, status)
    await rig.ask(answer, name=f"{name}:m", request=Request("Be brief.", [HI]))
    (turn,) = rig.sent.get("contents") or rig.sent["messages"]
    assert turn["role"] == "user" and re.search(f"Be brief.*{HI.text}", json.dumps(turn))


@pytest.mark.parametrize(
    ("status", "words", "asked"),
    [
        (402, "It needs more credits, or fewer max_tokens. You asked for 9000 tokens, but can only afford 4000.", 9000),
        (402, "It needs more credits, or fewer max_tokens. You asked for 9000 tokens, but can only afford 4000.", None),
        (429, "This request would exceed your rate limit of 4,000 output tokens per minute.", 9000),
    ],
)
async def test_the_output_limit_of_one_request_is_fitted_to_the_account(rig, status, words, asked):
    request = Request("", [HI], max_output_tokens=asked)
    await rig.ask(error(status, words), says(""), name="openrouter:m", request=request)
    await rig.ask(name="openrouter:m", request=request)
    assert [seen.body.get("max_tokens") for seen in rig.server.requests] == [asked, 4000, asked]


async def test_a_concession_that_did_not_help_is_not_remembered(rig):
    await failure(rig.ask(error(400, "The temperature outside is too high."), temperature=0))
    await rig.ask(says(""), temperature=0)
    assert ["temperature" in seen.body for seen in rig.server.requests] == [True, False, True]
    refusal = refusing("openai", holding("input_image"), "The image does not include a header.")
    await rig.ask(refusal, name="openai:m", request=Request("", [UserMessage((PICTURE,))]))
    assert "include" in rig.sent


async def test_a_refusal_that_may_have_been_charged_is_left_for_the_loop_to_retry(rig):
    refusal = sse({"error": {"type": "invalid_request_error", "message": "temperature is not supported"}})
    caught = await failure(rig.ask(refusal, temperature=0))
    assert caught.retryable and not caught.refused and len(rig.server.requests) == 1
    await rig.ask(says(""), temperature=0)
    assert "temperature" not in rig.sent


@pytest.mark.parametrize(
    ("name", "words", "sent"),
    [
        ("anthropic", "max_tokens: 9000 > 8192, which is the maximum allowed number of output tokens", 8192),
        ("deepseek", "Invalid max_tokens value, the valid range of max_tokens is [1, 8192]", 8192),
        ("groq", "`max_tokens` must be less than or equal to `8192`, which is less than the `context_window`", 8192),
        ("google", "It has a maxOutputTokens value of 9000 but the range is from 1 to 8193 (exclusive).", 8192),
        ("groq", "Unsupported parameter: 'max_tokens' is not supported. Use 'max_completion_tokens' instead.", 9000),
    ],
)
async def test_a_refused_output_limit_is_lowered_or_renamed(rig, name, words, sent):
    request = Request("", [HI], max_output_tokens=9000)
    await rig.ask(error(400, words), says(name), name=f"{name}:claude", request=request)
    ((field, limit),) = re.findall(r'"(max\w+)": (\d+)', json.dumps(rig.sent))
    assert int(limit) == sent and (field == "max_completion_tokens") == (sent == 9000)


@pytest.mark.parametrize("status", [413, 429])
async def test_a_budgets_output_limit_gives_way_to_a_small_rate_limit(rig, status):
    def answer(sent):
        asked = len(sent["messages"][0]["content"]) + sent["max_tokens"]
        words = f"Request too large for model `m` on tokens per minute (TPM): Limit 8000, Requested {asked}, reduce it."
        return error(status, words, code="rate_limit_exceeded") if asked > 8000 else says("")

    def ask(prompt):
        return rig.ask(answer, name="groq:m", request=Request("", [UserMessage((Text("x" * prompt),))], (), None, 8192))

    for prompt in (100, 100, 7000, 100):
        await ask(prompt)
    assert [seen.body["max_tokens"] for seen in rig.server.requests] == [8192, 4000, 4000, 4000, 1000, 4000]
    caught = await failure(ask(9000))
    assert not isinstance(caught, ContextOverflow) and not caught.retryable and "account's rate limit" in str(caught)


async def test_reasoning_content_is_added_or_removed_as_the_provider_demands(rig):
    missing = "thinking is enabled but reasoning_content is missing in assistant tool call message at index 1"
    await rig.ask(error(400, missing), says(""), request=Request("", signed_turn("openai"), TOOLS))
    assert rig.sent["messages"][1]["reasoning_content"] == " "
    own = AssistantMessage((Reasoning("hmm", {"field": "reasoning_content"}), Text("Hi")), "groq:m")
    refusal = refusing("", holding("reasoning_content"), "property 'reasoning_content' is unsupported")
    await rig.ask(refusal, name="groq:m", request=Request("", [HI, own, HI]))
    assert len(rig.server.requests) == 4


@pytest.mark.parametrize(
    ("words", "window"),
    [
        ("You passed 9000 input tokens. However, the model's context length is only 8192 tokens.", 8192),
        ("ContextWindowExceededError: The input (9000 tokens) is longer than the model's context length (8192).", 8192),
        ("Trying to keep the first 9000 tokens. The model is loaded with context length of only 8192 tokens.", 8192),
        ("Range of input length should be [1, 8192]", 8192),
        ("Input length 9000 exceeds the maximum allowed input length of 8192 tokens.", 8192),
        ("The decoder prompt (length 9000) is longer than the maximum model length of 8192.", 8192),
        ("Input validation error: `inputs` tokens + `max_new_tokens` must be <= 8192. Given: 9000", None),
        ("Input is too long for requested model.", None),
        ("too many tokens: total number of tokens in the prompt cannot exceed 8192 - received 9000", None),
        ("Requested tokens (9000) exceed context window of 8192", 8192),
        ("The input token count (9000) exceeds the maximum of 8192.", None),
        ("The prompt is longer than the maximum model length of 8192. Count the image tokens too.", 8192),
        ("Input validation error: `inputs` must have less than 8192 tokens. Given: 9000", None),
        ("max_tokens must be at least 1, got -812.", None),
        ("The context is full", None),
        ("Prompt exceeds max length", None),
        ("Total tokens of image and text exceed max message tokens", None),
        ("Request body too large for this model. Max size: 8000 tokens.", None),
        ("This model supports at most 8192 tokens, but the request has 9000 tokens.", None),
        ("The model's context window is 8192 tokens; this request needs 9000.", 8192),
        ("Maximum number of input tokens is 8192, got 9000", None),
        ("Context size has been exceeded.", None),
        ("The prompt (text + image tokens) is 9000 tokens, which is longer than the limit of 8192", None),
        ("The conversation does not fit in the context window.", None),
        ("Prompt tokens (9000) is greater than n_ctx (8192)", None),
        ("输入长度超过模型上限", None),
    ],
)
async def test_an_overflow_is_recognised_by_its_meaning(rig, words, window):
    caught = await failure(rig.ask(error(400, words)))
    assert isinstance(caught, ContextOverflow) and stated_window(str(caught)) == window


@pytest.mark.parametrize(
    ("status", "words"),
    [
        (400, "Number of input tokens has exceeded your per-minute rate limit."),
        (429, "Too many tokens, please wait before trying again."),
        (400, "Too many tokens, please wait before trying again."),
        (400, "You exceeded your token limit for this hour"),
        (500, "context deadline exceeded"),
        (400, "max_tokens must be less than the context window"),
        (400, "The input image size exceeds the maximum."),
        (400, "Invalid 'tools[0].function.description': string too long."),
        (400, "Input should be a valid list"),
        (400, "Output token limit exceeded: requested 16000, the model allows 8192"),
        (400, "You have exceeded your token limit for the free tier."),
        (403, "This key has exceeded its monthly token limit."),
        (402, "The prompt tokens exceed what you can afford."),
    ],
)
async def test_other_limits_are_no_overflow(rig, status, words):
    assert not isinstance(await failure(rig.ask(error(status, words))), ContextOverflow)


async def test_a_setting_that_a_gateway_refuses_with_a_500_is_left_out(rig):
    words = "litellm.UnsupportedParamsError: m does not support parameters: ['temperature']"
    await rig.ask(refusing("", holding("temperature"), words, 500), temperature=1)
    assert ["temperature" in seen.body for seen in rig.server.requests] == [True, False]


def picture(width=8, height=8, kind="PNG", mode="RGB", color=0, **how):
    PIL.Image.new(mode, (width, height), color).save(out := io.BytesIO(), kind, **how)
    return Image(out.getvalue(), f"image/{kind.lower()}")


def pictures(sent):
    found = re.findall(r'(?:base64,|"data": ")([\w+/=]+)', json.dumps(sent))
    return [PIL.Image.open(io.BytesIO(base64.b64decode(data))) for data in found]


def shown(*files):
    messages = [HI]
    for number, file in enumerate(files):
        made = Call("look", "{}", f"c{number:08}")
        messages += [AssistantMessage((made,)), ToolResult((file,), made.id, "look")]
    return Request("", messages, TOOLS, thread="t")


def encoded(image):
    return base64.b64encode(image.data).decode()


@pytest.mark.parametrize(("name", "size"), [("anthropic:m", (2000, 40)), ("openai:m", (4096, 82))])
async def test_a_large_image_is_scaled_and_the_model_is_told(rig, name, size):
    small = picture()
    await rig.ask(says(name[:-2]), name=name, request=shown(picture(5000, 100), small))
    assert [each.size for each in pictures(rig.sent)] == [size, (8, 8)]
    assert encoded(small) in json.dumps(rig.sent) and "from 5000x100 to {}x{}".format(*size) in json.dumps(rig.sent)


def test_an_image_is_brought_within_the_bytes_and_formats_that_providers_take():
    PIL.Image.frombytes("RGBA", (300, 300), random.Random(1).randbytes(360_000)).save(noise := io.BytesIO(), "PNG")
    assert len(media.fit(Image(noise.getvalue()), media.ImageLimits(size=20_000))[-1].data) <= 20_000
    turned = PIL.Image.Exif()
    turned[0x0112] = 6
    odd = [picture(kind="GIF"), picture(kind="BMP"), Image(picture().data, "image/jpeg")]
    odd += [picture(4000, 20, "JPEG", exif=turned), picture(4000, 20, mode="I;16", color=2**15)]
    sent = body("anthropic:m", shown(*odd).messages)
    assert re.findall(r"image/(\w+)", json.dumps(sent)) == ["png", "png", "png", "jpeg", "png"]
    assert pictures(sent)[3].size == (10, 2000) and pictures(sent)[4].getpixel((0, 0)) == (128, 128, 128)


def test_a_vast_image_or_one_for_a_text_model_becomes_a_note():
    assert "it is too large" in json.dumps(body("anthropic:m", shown(picture(9000, 9000, mode="1")).messages))
    sent = body("groq:openai/gpt-oss-120b", shown(picture()).messages)
    assert "takes no images" in json.dumps(sent) and not pictures(sent)


@pytest.mark.parametrize(
    ("status", "words"),
    [
        (400, "messages[3].content must be a string"),
        (400, "Failed to deserialize: unknown variant `image_url`, expected `text`"),
        (400, "Image input is not enabled for this model"),
        (400, "m is not a multimodal model"),
        (500, "Model does not support images. Please use a model that does."),
        (404, "No endpoints found that support image input"),
        (500, "image input is not supported - hint: you may need to provide the mmproj"),
    ],
)
async def test_a_model_that_takes_no_images_is_sent_notes_from_then_on(rig, status, words):
    for color in (1, 2):
        await rig.ask(refusing("", holding("image_url"), words, status), request=shown(picture(color=color)))
    assert len(rig.server.requests) == 3 and "takes no images" in json.dumps(rig.sent)


@pytest.mark.parametrize(
    ("status", "words"),
    [
        (500, "Failed to process inputs: image: unknown format"),
        (500, "Unsupported content part type: image_url"),
        (501, "Image input is not supported"),
        (400, "An image must have at least 16 pixels in each dimension"),
    ],
)
async def test_an_image_that_scaling_cannot_help_is_left_out_at_once(rig, status, words):
    await rig.ask(refusing("", holding("image_url"), words, status), request=shown(picture()))
    assert len(rig.server.requests) == 2 and "An image was left out" in json.dumps(rig.sent)


@pytest.mark.parametrize("bad", [PICTURE, picture(color=9)], ids=["corrupt", "readable"])
@pytest.mark.parametrize("place", [0, 2])
async def test_only_the_refused_image_is_left_out_and_only_in_its_thread(rig, bad, place):
    files = [picture(color=1), picture(color=2)]
    files.insert(place, bad)
    await rig.ask(refusing("", holding(encoded(bad)), "Could not process image"), request=shown(*files))
    assert len(pictures(rig.sent)) == 2
    count = len(rig.server.requests)
    await rig.ask(request=shown(*files))
    assert len(rig.server.requests) == count + 1
    await rig.ask(says(""), request=Request("", shown(*files).messages, TOOLS, thread="other"))
    assert encoded(bad) in json.dumps(rig.sent)


@pytest.mark.parametrize(
    ("status", "words"),
    [
        (400, "Too many images provided. This model supports up to 5 images"),
        (400, "Total number of images exceeds the maximum allowed of 5."),
        (413, "Request Entity Too Large"),
    ],
)
async def test_the_oldest_of_too_many_images_are_left_out(rig, status, words):
    await rig.ask(
        refusing("", lambda text: text.count("base64") > 5, words, status),
        request=shown(*(picture(width) for width in range(1, 8))),
    )
    assert [each.width for each in pictures(rig.sent)] == [5, 6, 7]


async def test_a_lower_limit_on_pixels_is_learned_from_the_refusal(rig):
    refusal = error(400, "messages.2.content.0: the image dimensions exceed max allowed size: 1200 pixels")
    await rig.ask(refusal, says(""), request=shown(picture(1500, 10)))
    assert [each.size for each in pictures(rig.sent)] == [(1200, 8)]


@pytest.mark.parametrize("words", ["A maximum of 100 PDF pages may be provided.", "Invalid argument."])
async def test_a_refused_pdf_is_sent_as_its_text(rig, words):
    await rig.ask(refusing("", holding("application/pdf"), words), request=shown(picture(), PDF))
    assert "Total 5" in json.dumps(rig.sent) and len(pictures(rig.sent)) == 1


async def test_a_bad_image_and_a_bad_pdf_are_both_found(rig):
    def answer(sent):
        if encoded(PICTURE) in json.dumps(sent):
            return error(400, "Could not process image")
        return error(400, "The PDF is not valid") if "application/pdf" in json.dumps(sent) else says("")

    await rig.ask(answer, request=shown(PICTURE, PDF, picture()))
    assert len(pictures(rig.sent)) == 1


async def test_resending_has_an_end(rig):
    caught = await failure(rig.ask(error(400, "Bad image."), request=shown(*(picture(n) for n in range(1, 40)))))
    assert "Bad image" in str(caught) and 1 < len(rig.server.requests) <= MAX_RESENDS + 1


async def test_a_thread_goes_on_after_a_filter_refuses_an_image(rig, store):
    @tool(effect="read")
    def look():
        """Look."""
        return picture()

    made = {"id": "1", "function": {"name": "look", "arguments": "{}"}}
    calling = json.dumps({"choices": [{"message": {"tool_calls": [made]}, "finish_reason": "tool_calls"}]})
    words = "Your input image may contain content that is not allowed."
    rig.server.answers = [calling, refusing("", holding("base64"), words, code="content_policy_violation")]
    agent = Agent("a", model=Model("groq:m", base_url=rig.server.url), tools=[look])
    async with AsyncRuntime(store) as rt:
        runs = [await rt.run(agent, text, thread="t") for text in ("Look", "Thanks")]
        assert any(isinstance(part, Image) for message in await rt.messages("t") for part in message.parts)
    assert [(run.status, run.usage.steps) for run in runs] == [("completed", 3), ("completed", 1)]


ODD = ToolSpec("odd", "Odd.", {"type": "object", "properties": {"a": {"type": "string", "x-odd": 1}}})


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("anthropic", "tools.1.custom.input_schema: JSON schema is invalid."),
        ("openai", "Invalid schema for function 'odd': In context=('properties', 'temperature'), it is odd."),
        ("google", "Unknown name \"x-odd\" at 'tools[0].function_declarations[1].parameters': Cannot find field."),
    ],
)
async def test_a_refused_tool_is_simplified_and_else_left_out(rig, name, words):
    request = Request("", [HI], (*TOOLS, ODD))
    for _ in range(2):
        await rig.ask(refusing(name, holding('"x-odd"'), words), name=f"{name}:m", request=request)
    assert len(rig.server.requests) == 3 and json.dumps(rig.sent).count("follow this JSON schema") == 1
    await rig.ask(refusing(name, holding('"odd"'), words), name=f"{name}:m", request=request)
    assert '"look"' in json.dumps(rig.sent)


@pytest.mark.parametrize(
    ("status", "words"),
    [
        (400, "Unsupported keyword in tool definition"),
        (400, "json: cannot unmarshal array into Go struct field .tools.function.parameters.properties"),
        (400, "Request contains an invalid argument."),
        (500, "Failed to initialize samplers: failed to parse grammar"),
    ],
)
async def test_a_refusal_that_names_no_tool_makes_all_plain(rig, status, words):
    await rig.ask(refusing("", holding('"x-odd"'), words, status), request=Request("", [HI], (*TOOLS, ODD)))
    assert json.dumps(rig.sent).count("follow this JSON schema") == len(TOOLS) + 1


async def test_many_refused_tools_or_an_unnamed_one_make_all_plain(rig):
    def answer(sent):
        odd = [at for at, each in enumerate(sent["tools"]) if '"x-odd"' in json.dumps(each)]
        return error(400, f"tools.{odd[0]}.input_schema: invalid") if odd else says("")

    request = Request("", [HI], tuple(ToolSpec(f"odd{n}", "Odd.", ODD.schema) for n in range(40)))
    await rig.ask(answer, request=request)
    assert len(rig.sent["tools"]) == 40
    await rig.ask(
        refusing("", holding('"x-odd"'), "JSON schema conversion failed", 500), name="groq:m", request=request
    )
    assert len(rig.sent["tools"]) == 40
