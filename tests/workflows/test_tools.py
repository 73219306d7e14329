import pytest
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from rlcore import workflows
from rlcore.chat.call_syntax import ToolCall
from rlcore.chat.format import ChatFormat
from rlcore.chat.tool_format import ToolFormat
from rlcore.workflows.builtin import calculate
from tests.support import tiny

CALL = '{"name": "add", "arguments": {"a": "}"}}'


def format_of(model, call):
    template = tiny.TEMPLATE.replace("<s>", "<s>{{ tools | tojson }}")
    template = template.replace("<|end|>", "{% for call in message.tool_calls %}" + call + "{% endfor %}<|end|>")
    return ToolFormat.of(ChatFormat(model, template=template))


@pytest.mark.parametrize(
    ("written", "reply", "count"),
    [
        (
            "<think></think><tool_call>\n{{ call.function | tojson }}</tool_call>",
            2 * f"So <tool_call>{CALL}</tool_call>",
            2,
        ),
        ("<tool_call>{{ call.function | tojson }}", f"<think><tool_call>{CALL}</think>{CALL}<tool_call>{CALL[:-1]}", 0),
        ("[TOOL_CALLS] [{{ call.function | tojson }}]", f"[TOOL_CALLS][{CALL}, 3, {CALL}]", 2),
        ("{{ call.function | tojson }}", "<|python_tag|>" + CALL.replace("arguments", "parameters"), 1),
        ("{{ call.function | tojson }}", f"One could write {CALL}", 0),
    ],
)
def test_the_template_shows_how_the_model_calls(tiny_model, written, reply, count):
    assert format_of(tiny_model, written).calls_in(reply) == count * [ToolCall("add", {"a": "}"})]


def test_calls_that_are_no_json_are_not_silently_missed(tiny_model):
    with pytest.raises(ValueError, match="does not write tool calls as JSON"):
        format_of(tiny_model, "<function={{ call.function.name }}>").calls_in("<function=add>")


def test_a_template_without_tools_gets_instructions(tiny_model):
    def add(a: int):
        """Adds one.

        Args:
            a: a number
        """

    form, tools = ToolFormat.of(ChatFormat(tiny_model)), workflows.workflow(tools=[add, {"name": "sub"}])(print).tools
    assert all(f'"name": "{name}"' in form.instructions(tools) for name in ("add", "sub"))
    (call,) = form.calls_in(f"<tool_call>{CALL}{form.stop_strings(tools)[0]}")
    assert form.result_message(call, "2") == {"role": "user", "content": "<tool_response>2</tool_response>"}


def test_an_observation_gets_no_space_before_it(tiny_model, tmp_path):
    tokenizer = Tokenizer(models.BPE({token: number for number, token in enumerate(["▁", "\n", "a", "</s>"])}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="</s>").save_pretrained(tmp_path)
    chat = ChatFormat(tmp_path)
    assert (chat.encode(["a"])[0].tolist(), chat.encode_part("a").tolist()) == ([0, 2], [2])


@pytest.mark.parametrize(
    ("expression", "result"),
    [
        (" (2 + 3) * -4.5", "-22.5"),
        ("0.1 + 0.2", "0.3"),
        ("2^3^2 // 5 % 100", "2"),
        ("1/3", "0.333333333333"),
        ("9 ** 0.5", "3"),
        ("10**20 + 1", "100000000000000000001"),
        ("1 / 0", "error: division"),
        ("9 ** 9 ** 9", "error: a number is too large"),
        ("1.0000001 ** 10 ** 9", "error: a number is too large"),
        ("1" * 501, "error: the expression has over"),
        *(
            (text, "error: use only")
            for text in ["__import__('os')", "x", "'a' * 9", "1,5", "(-1) ** 0.5", "", "1e999", "(" * 400]
        ),
    ],
)
def test_calculate(expression, result):
    assert calculate(expression).startswith(result) if result.startswith("error") else calculate(expression) == result
