"""A config as people save it loads, or is refused with the position and cause, and never with a secret."""

import hashlib
import json
from pathlib import Path

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from gateway.config import ConfigError, load
from gateway.config.load import loads
from gateway.runtime.gateway import Gateway

SECRET, FROM_ENV = "sk-live-4f9a77c1", "hunter-two-env"
BASE = f"""\
# café
providers:
  p:
    base_url: http://127.0.0.1:9/v1
    dialects: [chat]
    api_key: {SECRET}
models:
  m:
    targets: [{{provider: p}}]
    price: {{input: 1, output: 2}}
teams:
  a:
    limits: {{requests: 1000/min}}
    budget: {{usd: 50/month}}
    keys:
      k:
        secret: ${{KEY}}
"""


def build(text):
    data = text.encode() if isinstance(text, str) else text
    return Gateway(loads(data, Path("c.yaml"), {"KEY": FROM_ENV, "EMPTY": ""}))


def limits_of(gateway):
    limits = (*gateway.current.stacks.rate_limit.limits.all, *gateway.current.stacks.budget.limits.all)
    return {limit.label: limit.amount for limit in limits}


def edited(old, new):
    assert old in BASE
    return BASE.replace(old, new, 1)


SAME = {
    "BOM": BASE.encode("utf-8-sig"),
    "CRLF": BASE.replace("\n", "\r\n"),
    "CR": BASE.replace("\n", "\r"),
    "UTF-16": BASE.replace("\n", "\r\n").encode("utf-16"),
    "UTF-16 without a BOM": BASE.encode("utf-16-be"),
    "JSON with tabs": json.dumps(yaml.safe_load(BASE), indent="\t"),
    "document marks": f"---\n{BASE}---\n",
    "comma in braces": edited("1000/min", "1,000/min"),
    "comma in a block": edited(" {requests: 1000/min}", "\n      requests: 1,000 per Minute"),
    "dollars": edited("50/month", "$50.00 / Month"),
    "a list of rules": edited("{usd: 50/month}", "[{usd: 50/month, shadow: No, enforce: Strict}]"),
    "a default": edited("1000/min", '"${EMPTY:-1k}/${UNSET:-min}"'),
    "a merge": "x-usual: &usual {requests: 5/s}\n" + edited("{requests:", "{<<: *usual, requests:"),
    "one target": edited("[{provider: p}]", "{provider: p}"),
}


@pytest.mark.parametrize("name", SAME)
def test_the_same_config_however_it_was_saved(name):
    assert limits_of(build(SAME[name])) == {"team:a:requests/min": 1000, "team:a:usd/month": 50 * 10**9}


def test_text_stays_text():
    config = build(edited("  a:", "  no:").replace("${KEY}", "[0123, 1:30, '$${KEY}']")).config
    assert config.teams["no"].keys["k"].secret == ["0123", "1:30", "${KEY}"]


HASH = hashlib.sha256(FROM_ENV.encode()).hexdigest()
BAD_CONFIGS = [
    ("", "1:1: `providers` is required"),
    ("- a", "expected a mapping"),
    (f"```yaml\n{BASE}```", "1:1: .*Markdown fence"),
    (edited("base_url: ", "base_url:\xa0"), "line 4 has a no-break space"),
    (BASE.encode("cp1252"), "1:1: the file is not UTF-8"),
    (edited("dialects", "\0dialects"), "5:1: the file has a control character"),
    (edited("    api_key", "\tapi_key"), "6:1: not valid YAML.*not tabs"),
    (edited(SECRET, f'"{SECRET}'), "not valid YAML.*from line 6"),
    (edited(SECRET, f"*{SECRET}"), "6:14: no anchor"),
    (edited(SECRET, f"!!python/object:{SECRET} x"), "6:14: YAML tags"),
    (edited(SECRET, f"{SECRET} x"), "6:14: providers.p.api_key: a secret must be printable"),
    (edited("1000/min", "${KEY}"), 'put quotes around "\\${NAME}"'),
    (
        edited("1000/min", '"${KEY}"'),
        "13:24: teams.a.limits.requests: expected an amount per s, min, hour or day",
    ),
    (edited("1000/min", "1.000/min"), "ambiguous"),
    (edited("1000/min", ""), "teams.a.limits.requests: has no value"),
    (edited("requests", "request"), "teams.a.limits.request: unknown key; did you mean `requests`"),
    (edited("{requests: 1000/min}", "{}"), "13:5: teams.a.limits: limits nothing"),
    (edited("{requests:", "{models: [n], requests:"), "`n` matches no entry of `models`"),
    (edited("usd", "requests"), "teams.a.budget.requests: unknown key"),
    (edited("${KEY}", "${UNSET}"), "17:17: teams.a.keys.k.secret: the environment variable UNSET is not set"),
    (edited("${KEY}", "${EMPTY}"), "the secret is empty"),
    (edited("${KEY}", "$KEY"), "looks like an environment variable"),
    (edited(SECRET, "os.environ/KEY"), "looks like an environment variable"),
    (edited("http://127.0.0.1:9/v1", "https://api.anthropic.com"), "must end in /v1"),
    (edited("${KEY}", "${KEY"), "expected \\${NAME}"),
    (edited("secret: ${KEY}", f"sha256: {SECRET}"), "expected 64 hex digits"),
    (edited("secret: ${KEY}", f"{{secret:{SECRET}}}"), "a space after the colon"),
    (edited("k:\n        secret: ${KEY}", f"{SECRET}:"), r"keys.\(not shown\): needs a `secret`"),
    (f"{BASE}      other: {{sha256: {HASH}}}", "keys.other: has the same secret as teams.a.keys.k"),
    (f"{BASE}  a: {{}}", "18:3: duplicate key `a`: it is already on line 12"),
    (edited("provider: p", 'provider: "${KEY}"'), r"no provider is named `\(not shown\)`"),
    (edited("[{provider: p}]", "[{provider: p}, {provider: p}]"), "repeats an earlier target"),
    (edited("http://", f"http://me:{SECRET}@"), "can't hold a password"),
    (edited(":9/", f":{SECRET}/"), "expected a URL"),
    (edited("/v1", "/v1/chat/completions"), "leave the route off"),
    (edited("[chat]", "[chats]"), r"dialects\[0\]: not a known value; did you mean `chat`"),
    (edited("[chat]", f'[chat]\n    headers: {{x: "{SECRET}\\r\\ny: z"}}'), "on one line"),
    (
        edited("http://127.0.0.1:9/v1", "https://localhost\n    ca_file: absent.pem"),
        "ca_file: can't be used: No such",
    ),
    (
        edited("    price: {input: 1, output: 2}\n", ""),
        "8:3: models.m: `m` has no known price.*team:a:usd/month",
    ),
    (edited(", output: 2", ""), "`output` is required"),
    (edited("input: 1", "input: -1"), "expected dollars"),
    (BASE + "stack: [rate_limit]", "teams.a.budget: would not be applied: add `budget`"),
    (
        edited("    keys:", "    stack: [timeout]\n    keys:") + "stack: [rate_limit, budget]",
        "add the `team` marker",
    ),
    (edited("    keys:", "    stack: [budget]\n    keys:"), "belongs in the org's"),
    (BASE + "stack: [retry, rate_limit, budget]", "18:1: stack: `rate_limit` must be outside `retry`"),
    (BASE + "stack: [rate_limit, budget, budget]", "listed twice"),
    (BASE + "stack: [ratelimit]", "did you mean `rate_limit`"),
    (
        BASE + "stack: [rate_limit, budget, retry: {attempts: 0}]",
        r"stack\[2\].retry.attempts: must be at least 1",
    ),
    (BASE + "workers: 4", "workers: more than 1 needs Redis.*each worker would count"),
    (BASE + f"store: redis://:{SECRET}/x@localhost", "store: write a password's / .* as %2F"),
    (BASE + f"store: redis://:{SECRET}?x@localhost", "store: expected HOST.*%3F"),
    (BASE + f"store: redis://{SECRET}@localhost", "write a password after a colon"),
    (BASE + f"store: redis://localhost?password={SECRET}", "the URL's options are prefix"),
    (BASE + "store: redis://a,b", "several hosts need"),
    (BASE + "store: redis://a:0", "expected HOST or HOST:PORT"),
    (BASE + "store: redis+cluster://a/1", "only database 0"),
    (BASE + "store: redis+sentinel://a", "name the master"),
    (BASE + "store: redis://a?ca_file=ca.pem", "certificates are for TLS"),
    (BASE + "store: rediss://a?ca_file=absent.pem", "store: a certificate file .* No such file"),
    (BASE + "store: postgres://a", "expected sqlite:.* or redis://HOST"),
    (BASE + "store: {ledger: 'redis://a', cach: memory}", "store.cach: unknown key; did you mean `cache`"),
    (BASE + "workers: 2\nstore: {cache: 'redis://a'}", "more than 1 needs Redis"),
    (BASE + "stack: [cache: {ttl: 0}, rate_limit, budget]", "cache.ttl: must be longer than zero"),
    (BASE + "stack: [cache: {models: [n]}, rate_limit, budget]", "`n` matches no entry of `models`"),
    (BASE + "agents: {x: {model: n}}", "agents.x.model: `n` is no model"),
    (BASE + "agents: {x: {model: m, tools: [t]}}", "`t` matches no entry of `tools` or `agents`"),
    (BASE + "agents: {x: {model: m, stop_when: {step: 1}}}", "did you mean `steps`"),
    (BASE + "agents: {x: {model: m, stop_when: {reply_matches: '('}}}", "not a valid regular expression"),
    (BASE + "agents: {x: {model: m, stack: {turn: [budget]}}}", "`budget` can't run here"),
    (
        BASE + "agents: {x: {model: m, retrieval: absent}}",
        "retrieval: can't be used: there is no such folder",
    ),
    (BASE + "agents: {x: {model: m, instructions: {file: absent}}}", "instructions: can't be used: No such"),
    (BASE + "agents: {x: {model: m, settings: {model: n}}}", "sets this field itself"),
    (BASE + "agents: {x: {model: m, compaction: {at: 80}}}", "from 5% to 100%"),
    (BASE + "agents: {x: {model: m, policy: [{tool: t}]}}", "`effect` is required"),
    (edited("    keys:", "    agents: [x]\n    keys:"), "`x` matches no entry of `agents`"),
    (BASE + "tools: {t: {description: d}}", "needs exactly one of: http, python, mcp, agent"),
    (BASE + "tools: {a.b: {python: 'json:dumps'}}", "a tool's name is up to 64"),
    (BASE + "tools: {t: {python: 'absent:f'}}", "tools.t: can't be used: ModuleNotFoundError"),
    (BASE + "tools: {t: {python: 'math:sqrt'}}", "`x` can't be given by name"),
    (BASE + "tools: {t: {http: 'http://a', parameters: {required: 1}}}", "not a valid JSON Schema"),
    (BASE + "tools: {t: {http: 'http://a', idempotent: maybe}}", "expected true or false"),
    (BASE + f"tools: {{t: {{mcp: 'http://u:{SECRET}@a'}}}}", "can't hold a password"),
    (BASE + "policy: [{team: b, effect: deny}]", "team: `b` matches no team"),
    (BASE + "policy: [{arguments: {n: {over: 1}}, effect: deny}]", "`over` is not one of: equals"),
    (BASE + "policy: [{arguments: {n: {gt: many}}, effect: deny}]", "`gt` takes a number"),
    (BASE + "tool_stack: [guardrail: secret]", "did you mean `secrets`?"),
    (BASE + "tool_stack: [guardrail: {check: pii, at: input}]", "only tool_call and tool_result"),
    (BASE + "tool_stack: [guardrail: {check: pii, kinds: names}]", "one or more of: email, phone"),
    (BASE + "tool_stack: [guardrail: {check: pii, url: 'http://a'}]", "url: is only for the check `webhook`"),
    (BASE + "tool_stack: [guardrail: {check: patterns, patterns: '(?=a)'}]", "not a valid RE2 expression"),
    (BASE + "tool_stack: [guardrail: {check: judge, model: m}]", "the check `judge` needs `instructions`"),
    (BASE + "tool_stack: [guardrail: 'json:nothing']", "`guardrail` can't be made: AttributeError"),
    (BASE + "    tools: [lookup]", "`lookup` matches no entry of `tools`"),
    (
        BASE + "    stack: [guardrail: pii]\nstack: [cache: {shared: true}, team, rate_limit, budget]",
        "a shared cache would answer for a team's guardrail",
    ),
    (BASE + "listen: 127.0.0.1:8081", "the same as `listen`"),
    (BASE + "listen: localhost:99999", "expected HOST:PORT"),
    (BASE + "x-a: " + "[" * 100_000, "nest(ed too deeply|ing depth)"),
    (BASE + "x-a: " + "[" * 50 + "]" * 50, "nested too deeply"),
    (BASE + "x-a: &a [*a]", "no anchor"),
    (
        BASE + "x-0: &a0 [1]\n" + "".join(f"x-{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(30)),
        "too large",
    ),
]


@pytest.mark.parametrize(("text", "error"), BAD_CONFIGS, ids=[error for _, error in BAD_CONFIGS])
def test_an_error_has_its_position_and_cause_and_no_secret(text, error):
    with pytest.raises(ConfigError, match=error) as caught:
        build(text)
    assert all(line.startswith("c.yaml:") for line in str(caught.value).splitlines())
    assert SECRET not in str(caught.value)
    assert FROM_ENV not in str(caught.value)


def test_every_error_is_reported_once_in_order():
    text = edited("1000/min", "lots").replace("provider: p", "provider: q") + "colour: red\n"
    with pytest.raises(ConfigError) as caught:
        build(text)
    paths = [line.split(": ")[1] for line in str(caught.value).splitlines()]
    assert paths == ["models.m.targets[0].provider", "teams.a.limits.requests", "colour"]


@pytest.mark.slow
@settings(max_examples=600)
@given(st.integers(0, len(BASE)), st.integers(0, 30), st.text("\n :-[]{},&*?!\"'#$~x0é", max_size=4))
def test_no_typo_gives_a_traceback_or_a_secret(at, length, typed):
    try:
        build(BASE[:at] + typed + BASE[at + length :])
    except ConfigError as error:
        assert SECRET[3:] not in str(error)
        assert FROM_ENV not in str(error)


def test_the_example_config_is_valid():
    names = ("SCALLION_ADMIN_KEY", "OPENAI_API_KEY", "ANTHROPIC_API_KEY", "SEARCH_CI_KEY", "INTERNS_KEY")
    loaded = load(Path(__file__).parents[3] / "examples" / "scallion.yaml", {name: name for name in names})
    assert (len(limits_of(Gateway(loaded))), loaded.errors.warnings) == (10, [])
