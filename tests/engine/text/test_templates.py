import tracemalloc

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support import SMOL
from tokenpace import InputError
from tokenpace.engine.text import templates

HI = [{"role": "user", "content": "Hi"}]
BIG = "{% set big = 'a' * 4000000 %}"


def doubling(step, start="'ab'"):
    loop = f"{{% for i in range(40) %}}{{% set n.v = {step} %}}{{% endfor %}}"
    return f"{{% set n = namespace(v={start}) %}}{loop}{{{{ n.v }}}}"


@pytest.fixture(scope="module")
def smol():
    import transformers

    return transformers.AutoTokenizer.from_pretrained(SMOL)


@pytest.mark.slow
@settings(max_examples=40)
@given(contents=st.lists(st.text(max_size=20), min_size=1, max_size=4))
def test_rendering_equals_transformers(smol, contents):
    turns = [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(contents)]
    dialect = "{% for m in messages[:3] %}\n  {% generation %}{{ m | tojson(indent=2) }}{% endgeneration %}\n"
    dialect += "{{ '%s %d' % (m.role, 1) ~ '{}!'.format(m.content) ~ [1, none] }}{% break %}{% endfor %}{{ eos_token }}"
    dialect += "{{ messages | map(attribute='content') | map('trim') | join('-') | replace('a', 'bb') | indent(2) }}"
    for source in (smol.chat_template, dialect):
        expected = smol.apply_chat_template(turns, chat_template=source, tokenize=False, add_generation_prompt=True)
        assert templates.render_template(source, turns, smol.special_tokens_map) == expected


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("{{ ''.__class__.__mro__ }}", "unsafe"),
        ("{{ messages.clear() }}", "unsafe"),
        ("{% include 'secrets.txt' %}", "no loader"),
        ("{% set r = range(99999) %}{% for a in r %}{% for b in r %}{% endfor %}{% endfor %}", "ran for more"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "Recursion"),
        ("\n{% for %}", "line 2"),
    ],
)
def test_templates_are_sandboxed(source, cause, monkeypatch):
    monkeypatch.setattr(templates, "TIME_LIMIT_S", 0.1)
    with pytest.raises(InputError, match=cause):
        templates.render_template(source, HI, {})


@pytest.mark.parametrize(
    "source",
    [
        "{{ 'a' * 10**9 }}",
        "{{ 9 ** (9 ** 9) }}",
        "{{ 'a' | center(1000000000) }}",
        "{{ 'a'.ljust(1000000000) }}",
        "{{ 'a'.encode().zfill(1000000000) }}",
        "{{ '%1000000000s' % 'a' }}",
        "{{ '%*s' % (1000000000, 'a') }}",
        "{{ '%1000000000s' | format('a') }}",
        "{{ '{:>1000000000}'.format('a') }}",
        "{{ '{:>{}}'.format('a', '1000000000') }}",
        "{{ ('a' * 50000).replace('a', 'b' * 20000) }}",
        "{{ ('a' * 50000) | replace('', 'b' * 20000) }}",
        "{{ ('a' * 50000).translate({97: 'b' * 20000}) }}",
        "{{ ('\\t' * 50000).expandtabs(20000) }}",
        "{{ ('a\\n' * 50000) | indent(20000) }}",
        "{{ range(50000) | join('b' * 20000) }}",
        "{{ ('b' * 20000).join('a' * 50000) }}",
        "{{ [1] | tojson(indent=1000000000) }}",
        "{{ [1] | batch(200000000, 0) | list }}",
        "{{ range(20000) | map('center', 50000) | list }}",
        "{{ strftime_now('%999Y' * 1000000) }}",
        BIG + "{{ [big] * 250 }}",
        BIG + "{{ {}.fromkeys(range(250), big) }}",
        BIG + "{% for i in range(250) %}{{ big }}{% endfor %}",
        BIG + "{% set all %}{% for i in range(250) %}{{ big }}{% endfor %}{% endset %}",
        BIG + "{% macro f(text) %}{{ f(text[1:]) }}{% endmacro %}{{ f(big) }}",
        BIG + "{{ big | batch(1) | list }}",
        BIG + "{{ cycler(*big) }}",
        BIG + "{{ big.strip('b' * 4000000 + 'a') }}",
        BIG + "{{ big | int(base=16) // 7 }}",
        doubling("n.v ~ n.v"),
        doubling("n.v + n.v"),
        doubling("[n.v, n.v]", "'a' * 9999"),
        doubling("dict(a=n.v, b=n.v)", "'a' * 9999"),
        doubling("n.v | tojson", "'\"' * 9999"),
    ],
)
def test_a_template_that_would_fill_the_memory_is_stopped_early(source):
    tracemalloc.start()
    try:
        with pytest.raises(templates.TemplateTooCostly, match="too large"):
            templates.render_template(source, HI, {})
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 300 * 2**20
