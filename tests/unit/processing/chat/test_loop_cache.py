"""A render that reuses the loops of earlier ones must give exactly the text of a fresh render."""

import copy
import random

import pytest
from msgspec.structs import replace

from dyn_cli.core.errors import InvalidRequest
from dyn_cli.core.memo import Memo
from dyn_cli.processing.caching_preprocessor import CachingPreprocessor
from dyn_cli.processing.chat.loop_cache import LoopCache
from dyn_cli.processing.chat.loop_rewriter import CACHE_VARIABLE
from dyn_cli.processing.chat.template import compile_template
from dyn_cli.processing.digest_cache import DigestCache
from dyn_cli.processing.preprocessor import TemplatePreprocessor
from tests.support.chats import call, parse_chat, say, tool
from tests.support.data import data_file
from tests.support.histories import make_history


class CountingStore(DigestCache):
    def __init__(self):
        super().__init__(2**24)
        self.hits = self.misses = 0

    def get(self, key):
        value = super().get(key)
        self.hits, self.misses = self.hits + (value is not None), self.misses + (value is None)
        return value


def grow_conversation(rng):
    """Yield an agent's requests. Now and then one edits, shortens or disorders its history."""
    tools = [tool(f"tool_{n}", city={"type": "string"}) for n in range(10)]
    messages, kwargs = [say("system", "Be brief."), say("user", "Go.")], {}
    for turn in range(14):
        for n in range(rng.randint(1, 2)):
            call_id, thought = f"call{turn}x{n}", rng.choice([None, f"Thought {turn}."])
            calls = [call("tool_1", f'{{"city": "c{turn}"}}', call_id)]
            remark = rng.choice(["", "Looking."])
            messages.append(say("assistant", remark, tool_calls=calls, reasoning_content=thought))
            messages.append(say("tool", rng.choice(["ok", "雪 <|im_end|>"]), tool_call_id=call_id))
        match rng.randrange(14):
            case 0 | 1 | 2:  # Many templates now drop the reasoning of all earlier turns.
                messages += [say("assistant", "Done.", reasoning_content="Hm."), say("user", "On.")]
            case 3:
                n = rng.randrange(len(messages))
                messages[n] = messages[n] | {"content": "Edited."}
            case 4:
                del messages[2:4]
            case 5:
                kwargs = {"enable_thinking": rng.random() < 0.5}
            case 6:
                rng.shuffle(tools)
            case 7 if turn > 10:
                messages += make_history(rng)[0]
        yield parse_chat(messages=messages, tools=tools, chat_template_kwargs=kwargs)


def test_every_public_template_gives_the_ids_of_a_fresh_rendering(card):
    memos = {}
    for path in sorted(data_file("").glob("*chat-templates/*.jinja")):
        with_template = replace(card, chat_templates={"default": path.read_text("utf-8")})
        fresh = TemplatePreprocessor(with_template)
        caching = CachingPreprocessor(with_template, 2**24)
        for chat in grow_conversation(random.Random(path.stem)):
            # As in a frontend, a message that was seen before is the same object, with its memo.
            shared = [
                memos.setdefault(repr(message), Memo(copy.deepcopy(message))).value
                for message in chat.messages
            ]
            token_ids = caching.encode(replace(chat, messages=shared)).tolist()
            assert token_ids == fresh.encode(chat).token_ids, path.stem


def render_or_fail(template, **variables):
    try:
        return template(variables)
    except InvalidRequest:
        return None


def check_growing_history(source, rng):
    """Compare cached and fresh renders of a history that changes, and return the cache's store."""
    template, store, messages = compile_template(source), CountingStore(), []
    for turn in range(16):
        messages += [{"role": rng.choice("uat"), "n": rng.randrange(3)} for _ in range(3)]
        if turn % 5 == 4:  # Python takes 1, 1.0 and True for equal, and templates print them apart.
            messages[rng.randrange(len(messages))] = {"role": "u", "n": rng.choice([1, 1.0, True])}
        variables = {"messages": list(messages), "flag": turn // 6, "later": "given"}
        cached = render_or_fail(template, **variables, **{CACHE_VARIABLE: LoopCache(store, None)})
        assert cached == render_or_fail(template, **variables), source
    return store


def build_template(body, before="", after=""):
    return (
        f"{{% set ns = namespace(a=0, b='') %}}{before}"
        f"{{% for m in messages %}}{{{{ m.role }}}}{body}{{% endfor %}}{{{{ ns }}}}{after}"
    )


CACHED_BODIES = [
    "{{ m.n }}{{ flag }}",
    "{{ loop.index0 }}{{ loop.index }}{{ loop.first }}{{ loop.last }}",
    "{{ loop.previtem }}{{ loop.nextitem is defined }}{{ loop.nextitem }}",
    "{{ messages[loop.index0 - 1] }}{{ messages[loop.index0 + 1] }}{{ messages[0] }}",
    "{% set ns.a = ns.a + m.n %}{{ ns.a }}",
    "{% if m.role == 'u' %}{% set ns.b = m %}{% endif %}{{ ns.b }}",
    "{% if m.n %}{% set local = m.n %}{% endif %}{{ local }}",
    "{% if m.n == 2 %}{% continue %}{% endif %}!",
    "{% for k in range(3) %}{{ loop.length }}{% if k == m.n %}{% break %}{% endif %}{% endfor %}",
    "{% for k in range(loop.index0 % 2) %}{{ k }}{% else %}{{ loop.index }}{% endfor %}",
    "{% set inner = namespace(x=m.n) %}{{ inner.x }}{{ later }}",
    "{% if flag == 2 and m.n == 2 %}{{ raise_exception('no') }}{% endif %}",
]
FRESH_BODIES = [
    "{{ loop.length }}",
    "{{ loop.revindex }}",
    "{{ loop['length'] }}",
    "{{ loop.cycle('a', 'b', 'c') }}",
    "{{ loop.changed(m.role) }}",
    "{{ messages | length }}",
    "{{ messages[-1] }}",
    "{{ messages[loop.index0 + 2] }}",
    "{{ messages[loop.index0 - 2] }}",
    "{{ messages[loop.index:] | length }}",
    "{% for k in range(3) %}{{ messages[loop.index0] }}{% endfor %}",
    "{% if loop.index0 == 20 %}{% break %}{% endif %}",
    "{{ strftime_now('%Y') }}",
    "{{ [m.role] | random }}",
]


@pytest.mark.parametrize("body", CACHED_BODIES)
def test_a_loop_that_reads_only_its_inputs_is_reused(body):
    assert check_growing_history(build_template(body), random.Random(0)).hits


@pytest.mark.parametrize("body", FRESH_BODIES)
def test_a_loop_that_may_read_more_is_rendered_anew(body):
    assert not check_growing_history(build_template(body), random.Random(0)).hits


@pytest.mark.parametrize(
    ("before", "body", "after"),
    [
        ("{% set count = messages | length %}", "{{ count - loop.index }}", ""),
        ("{% set all = messages %}", "{{ all[-1] }}", ""),
        ("{% set ns.all = messages %}", "{{ ns.all[-1] }}", ""),
        ("{% set other = ns if flag else namespace(a=0, b='') %}", "{% set other.a = 1 %}", ""),
        (
            "{% set ns.inner = namespace(x=0) %}",
            "{% set i = ns.inner %}{% set i.x = i.x + 1 %}",
            "",
        ),
        ("{% set comma = joiner() %}", "{{ comma() }}", ""),
        ("{% set cycle = cycler(1, 2, 3) %}", "{{ cycle.next() }}", ""),
        ("{% set lazy = range(99) | map('string') %}", "{{ lazy | first }}", ""),
        ("{% set seen = [] %}", "{% set _ = seen.append(m.n) %}", "{{ seen }}"),
        ("{% set pair = (1, 2) if flag else [1, 2] %}", "{{ pair }}", ""),
        ("{% macro f() %}{{ flag }}{% set ns.a = ns.a + 1 %}{% endmacro %}", "{{ f() }}", ""),
        ("{% macro g() %}{{ messages | length }}{% endmacro %}", "{{ g() }}", ""),
        ("{% if flag %}{% macro h() %}{{ flag }}{% endmacro %}{% endif %}", "{{ h and h() }}", ""),
        ("{% set range = flag %}", "{{ range }}", ""),
        ("", "{{ ns.b is sameas loop.previtem }}{% set ns.b = m %}", ""),
        ("{% set d = {'t': ''} %}", "{% set d.t %}{{ d.t }}{{ m.n }}{% endset %}", "{{ d.t }}"),
        ("{% set p = [(1, 2)] if flag else [[1, 2]] %}", "{{ p }}", ""),
        ("{% set l = range(99) | local_list %}", "{{ l['pop']() }}", ""),
        ("", "{% for k in [1] %}" * 19 + "{% endfor %}" * 19, ""),
        ("", "{{ later }}", "{% set later = 1 %}"),
        ("", "{{ m.n }}", "{% set messages = [] %}"),
    ],
)
def test_state_outside_the_loop_is_never_stale(before, body, after):
    check_growing_history(build_template(body, before, after), random.Random(0))


def test_any_mix_of_statements_renders_as_it_would_afresh():
    rng = random.Random(0)
    for _ in range(30):
        statements = rng.choices(CACHED_BODIES * 5 + FRESH_BODIES, k=4)
        check_growing_history(build_template("".join(statements)), rng)


def test_different_salts_share_no_chunks():
    template, store = compile_template(build_template("")), CountingStore()
    messages = [{"role": "u", "n": n} for n in range(20)]
    for salt in (None, "a", "b"):
        template({"messages": messages, CACHE_VARIABLE: LoopCache(store, salt)})
    assert store.hits == 0
    template({"messages": messages, CACHE_VARIABLE: LoopCache(store, "a")})
    assert store.hits == store.misses // 3 > 0


def test_a_template_cannot_reach_the_cache():
    template = compile_template(build_template(f"{{{{ {CACHE_VARIABLE} }}}}"))
    variables = {"messages": [{"role": "u"}] * 20, CACHE_VARIABLE: LoopCache(CountingStore(), None)}
    assert "LoopCache" not in template(variables)
