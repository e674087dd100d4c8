"""The manual says what the product does."""

import ast
import json
import re
import shlex
import subprocess
import sys
import tomllib

import pytest
import yaml

from devhook import __version__
from devhook.agent.metrics import GAUGES as AGENTS_GAUGES
from devhook.checks.verdict import verdict
from devhook.cli.parser import SCHEMAS as SCHEMA_NAMES
from devhook.cli.parser import build_parser
from devhook.families import all_checks
from devhook.job.settings import SETTINGS
from devhook.job.sources import GID_VARIABLES
from devhook.metrics.collector import gauges
from devhook.model.caller import SERVING, Caller
from devhook.policy import Policy
from devhook.schemas import published_schemas
from tests.support.schemas import SCHEMAS
from tests.support.tools import REPO

POLICY = SCHEMAS["policy"]
PAGES = {path: path.read_text() for path in (REPO / "README.md", *sorted(REPO.glob("docs/*.md")))}
MANUAL = "\n".join(PAGES.values())
RECIPES = "".join(re.findall(r"(?s)```sh\n(.*?)```", MANUAL))
EXAMPLES = dict(re.findall(r"```console\n\$ devhook (.*)\n((?s:.*?))```", MANUAL))


def page(name):
    return PAGES[REPO / "docs" / name]


def listed_checks(heading):
    """The id, fault and default of each check in one section."""
    section = page("checks.md").partition(f"\n## {heading}")[2].partition("\n## ")[0]
    return re.findall(r"(?m)^\| `([\w-]+)` \| (\w+) \| (\w+) \| .+ \|$", section)


def defaults(schema):
    return {
        key: rule["default"] if "default" in rule else defaults(rule)
        for key, rule in schema["properties"].items()
        if "default" in rule or "properties" in rule
    }


def default_level(check):
    (problem,) = verdict([check.finding("x", "y")], SERVING, Policy({}), Caller())
    return problem.level


@pytest.mark.parametrize("command", EXAMPLES)
def test_example_prints_what_is_shown(devhook, monkeypatch, command):
    monkeypatch.chdir(REPO)

    assert devhook(*shlex.split(command))[1:] == (EXAMPLES[command], "")


@pytest.mark.parametrize(
    "command", sorted(set(re.findall(r"(?m)^(?:/\S+/)?devhook ([a-z][^#\n]*)", RECIPES)))
)
def test_command_line_in_a_recipe_parses(command):
    assert build_parser().parse_args(shlex.split(command)).action


def test_links_lead_somewhere():
    for path, text in PAGES.items():
        for target, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", text):
            linked = (path.parent / target).resolve() if target else path
            assert linked.exists(), (path.name, target)
            headings = re.findall(r"(?m)^#+ (.*)", PAGES.get(linked, ""))
            assert not anchor or anchor in [
                re.sub(r"[^\w-]", "", h.lower().replace(" ", "-")) for h in headings
            ]


def test_each_message_in_the_list_of_refusals_is_one_that_devhook_gives():
    trees = (ast.parse(path.read_text()) for path in REPO.glob("hook/**/*.py"))
    said = "\n".join(
        str(node.value) for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Constant)
    )
    quoted = re.findall(
        r"`([^`]+)`", " ".join(re.findall(r"(?m)^\| (`.*?) \|", page("refusals.md").split("\n## ")[1]))
    )

    assert len(quoted) > 10 and [text for text in quoted if text not in said] == []


def test_example_policy_and_its_page_give_every_default():
    example = (REPO / "examples/policy.toml").read_text()
    table = re.findall(r"(?m)^\| (`[\w.`, ]+`) \| `(.*?)` \|", page("policy.md"))
    rows = (f"{key.strip('`')} = {value}" for keys, value in table for key in keys.split(", "))
    levels = {check.id: default_level(check) for check in all_checks() if check.adjustable}
    plain = {key: value for key, value in defaults(POLICY).items() if key not in ("checks", "defaults")}

    assert tomllib.loads(re.sub(r"(?m)^#(?=\w)", "", example)) == defaults(POLICY) | {"checks": levels}
    assert tomllib.loads("\n".join(rows)) == plain
    assert all(Policy(tomllib.loads(text)).settings for text in re.findall(r"(?s)```toml\n(.*?)```", MANUAL))


@pytest.mark.parametrize(
    ("heading", "adjustable"), [("Checks whose level", True), ("Checks that you cannot set", False)]
)
def test_every_check_is_listed_with_its_fault_and_default(heading, adjustable):
    levels = {check.id: default_level(check) for check in all_checks()} | {"granted-by-others": "varies"}
    checks = [(c.id, c.fault, levels[c.id]) for c in all_checks() if c.adjustable == adjustable]

    assert sorted(listed_checks(heading)) == sorted(checks)


def test_every_make_target_is_listed():
    targets = re.search(r"(?m)^\.PHONY: (.*)", (REPO / "Makefile").read_text())[1].split()

    assert [target for target in targets if f"`make {target}`" not in page("development.md")] == []


def test_walkthrough_shows_the_family_that_the_tests_run():
    shown = "\n\n".join(re.findall(r"(?s)```python\n(.*?)```", page("adding-a-family.md")))
    source = (REPO / "tests/standins/toy_family.py").read_text()

    assert shown == source[source.index("from devhook") :]


def test_every_metric_is_listed():
    listed = re.findall(r"(?m)^\| `devhook_(\w+)`", page("metrics.md"))

    assert sorted(listed) == sorted([*gauges(), *AGENTS_GAUGES, "refusals_total", "findings_total"])


def test_every_alert_is_listed_with_how_long_it_waits():
    rules = yaml.safe_load((REPO / "packaging/helm/devhook/files/alerts.yaml").read_text())["groups"][0][
        "rules"
    ]
    listed = re.findall(
        r"(?m)^\| `(Devhook\w+)` \|[^|]+\| (?:(\d+) minutes )?\|$", page("kubernetes-nodes.md")
    )

    assert dict(listed) == {rule["alert"]: rule.get("for", "").removesuffix("m") for rule in rules}


def test_chart_has_this_version_and_this_policys_schema():
    chart = REPO / "packaging/helm/devhook"
    schema = subprocess.check_output([sys.executable, chart.parent / "values_schema.py"], text=True)

    assert (chart / "values.schema.json").read_text() == schema
    assert (
        re.findall(r'(?m)^(?:version|appVersion): "?([^"\n]+)', (chart / "Chart.yaml").read_text())
        == [__version__] * 2
    )


def test_published_schemas_are_current():
    assert sorted(SCHEMA_NAMES) == sorted(published_schemas())
    assert {path.stem: json.loads(path.read_text()) for path in REPO.glob("docs/schemas/*")} == SCHEMAS


def test_every_setting_that_is_judged_is_listed():
    variables = {*(row.variable for row in SETTINGS), *GID_VARIABLES}

    assert [variable for variable in variables if f"`{variable}`" not in page("jobs.md")] == []
