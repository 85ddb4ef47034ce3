"""Templates in the styles of today's reasoning and tool models, each with the tokens that end its turns."""

from tests.data import samples

TOKENS = ("<U>", "<A>", "<R>", "<S>", "<end>", "<done>", "<call>", "<muse>", "</muse>")
TOOLS = "{% for t in tools or [] %}can {{ t.function.name }}: {{ t.function.description + '\n' }}{% endfor %}"
CALLS = "{% for c in m.tool_calls or [] %}<call>{{ c.function | tojson }}{% endfor %}"
HEADER = "{{ {'user': '<U>', 'assistant': '<A>', 'tool': '<R>', 'system': '<S>'}[m.role] }}"
LATER = "{% set later = messages[loop.index:] | map(attribute='role') | list %}"


def _template(turn, prompt="<A>"):
    loop = "{% for m in messages %}" + LATER + turn + "{% endfor %}"
    return TOOLS + loop + "{% if add_generation_prompt %}" + prompt + "{% endif %}"


# Its prompt opens a thought, which no rendered answer has. Arguments are taken as text.
DELETES_THOUGHTS = _template(
    HEADER + "{{ m.content.rpartition('</muse>')[2] }}"
    "{% for c in m.tool_calls or [] %}<call>{{ c.function.name + ' ' + c.function.arguments }}{% endfor %}"
    "{{ eos_token if m.role == 'assistant' }}",
    "<A><muse>\n",
)
# Thoughts stay only after the last question, and an answer there always has one.
KEEPS_LAST_THOUGHTS = _template(
    HEADER + "{% if m.role == 'assistant' and 'user' not in later %}"
    "<muse>\n{{ m.reasoning_content }}</muse>{% endif %}{{ m.content | trim }}" + CALLS + "<end>\n",
    "<A>{{ '<muse>\n</muse>' if thinking is false else '<muse>\n' }}",
)
NEXT_HEADER_STOPS = _template(
    HEADER
    + "{% if m.reasoning_content %}<muse>{{ m.reasoning_content }}</muse>{% endif %}{{ m.content }}"
    + CALLS
)
# One token ends a thought and an earlier answer, another the last answer, and a third a call.
CHANNELS = _template(
    "{% if m.role == 'assistant' %}{% if m.thinking and m.content and m.tool_calls %}"
    "{{ raise_exception('one or the other') }}{% endif %}"
    "{% set thought = m.thinking or (m.tool_calls and m.content) %}"
    "{% if thought and 'assistant' not in later %}<A>think {{ thought }}<end>{% endif %}"
    "{% if m.tool_calls %}{% set f = m.tool_calls[0].function %}"
    "<A>to {{ f.name }} {{ f.arguments | tojson }}<call>"
    "{% else %}<A>say {{ m.content }}{{ '<end>' if later or add_generation_prompt else '<done>' }}{% endif %}"
    "{% elif m.role == 'tool' %}"
    "<R>{{ loop.previtem.tool_calls[0].function.name }} {{ m.content | tojson }}<end>"
    "{% else %}" + HEADER + "{{ m.content }}<end>{% endif %}"
)
# Ids of nine characters, no header, the tools before the last question, and no text beside a call.
SHORT_IDS = (
    "{% for m in messages %}" + LATER + "{% if m.role == 'user' %}{% if 'user' not in later %}" + TOOLS
    + "{% endif %}[INST]{{ m.content }}[/INST]{% elif m.tool_calls %}{% for c in m.tool_calls %}"
    "{{ raise_exception('a bad id') if c.id | length != 9 }}<call>{{ c.function | tojson }}{{ c.id }}"
    "{% endfor %}</s>{% elif m.role == 'tool' %}<R>{{ m.content }} {{ m.tool_call_id + '.' }}"
    "{% elif m.role == 'system' %}<S>{{ m.content }}{% else %}{{ m.content }}</s>{% endif %}{% endfor %}"
)  # fmt: skip
# Calls, results and the answer share one turn. A result is found by its id, and its header stops the model.
RESULTS_INSIDE = _template(
    "{% if m.role == 'assistant' %}{{ '<A>' if loop.previtem.role != 'tool' }}" + CALLS
    + "{% for c in m.tool_calls or [] %}"
    "{% for r in messages if r.role == 'tool' and r.tool_call_id == c.id %}"
    "<R>{{ c.function.name }}={{ r.content }};{% endfor %}{% endfor %}{{ m.content }}"
    "{{ '<R>' if m.tool_calls and not later else '<end>' if m.content }}"
    "{% elif m.role != 'tool' %}" + HEADER + "{{ m.content }}<end>{% endif %}",
    "{{ '<A>' if messages[-1].role != 'tool' }}",
)  # fmt: skip

STYLES = {
    "ChatML": (samples.CHATML, ["<|im_end|>"]),
    "deletes thoughts": (DELETES_THOUGHTS, ["</s>"]),
    "keeps the last thoughts": (KEEPS_LAST_THOUGHTS, ["<end>"]),
    "the next header stops": (NEXT_HEADER_STOPS, ["<U>", "<R>"]),
    "channels": (CHANNELS, ["<done>", "<end>", "<call>"]),
    "short ids": (SHORT_IDS, ["</s>"]),
    "results inside": (RESULTS_INSIDE, ["<end>", "<R>"]),
}


def words_for(template):
    return samples.vocabulary(template, more=TOKENS)
