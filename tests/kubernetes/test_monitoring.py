"""The chart's alert rules under promtool, and its PodMonitor and dashboard under a real Prometheus."""

import json
import re
import subprocess
from pathlib import Path
from urllib.parse import urlencode

import pytest
import yaml

from devhook.samples import gpu_node
from tests.support.driver import nvml_reports
from tests.support.tools import REPO, need_tool
from tests.support.waiting import eventually

from .chart import NAMESPACE, PLAIN
from .cluster import GPU_CLASS, PARTIAL, Pod
from .node import KUBECONFIG, NAME

SERVER = "127.0.0.1:9090"
CASES = Path(__file__).with_name("alerts.yaml")


def test_promtool_passes_a_case_in_which_each_alert_fires():
    subprocess.run([need_tool("prometheus/usr/bin/promtool"), "test", "rules", CASES], check=True)

    cases = yaml.safe_load(CASES.read_text())
    rules = yaml.safe_load((CASES.parent / cases["rule_files"][0]).read_text())["groups"][0]["rules"]
    fired = {
        case["alertname"]
        for test in cases["tests"]
        for case in test["alert_rule_test"]
        if case.get("exp_alerts")
    }
    assert fired == {rule["alert"] for rule in rules}


def scrape_config(monitor):
    """Stands in for the Prometheus Operator, which makes this of a PodMonitor."""
    (endpoint,), meta = monitor["spec"]["podMetricsEndpoints"], "__meta_kubernetes_"
    wanted = {
        f"pod_label_{re.sub(r'[./]', '_', k)}": v
        for k, v in monitor["spec"]["selector"]["matchLabels"].items()
    }
    wanted["pod_container_port_name"] = endpoint["port"]
    usual = {"namespace": "namespace", "pod": "pod_name", "container": "pod_container_name"}
    own = (
        {re.sub("[A-Z]", r"_\g<0>", key).lower(): value for key, value in each.items()}
        for each in endpoint["relabelings"]
    )
    return {
        "job_name": "podMonitor",
        "kubernetes_sd_configs": [{"role": "pod", "kubeconfig_file": KUBECONFIG}],
        "relabel_configs": [
            *(
                {"action": "keep", "source_labels": [meta + name], "regex": value}
                for name, value in wanted.items()
            ),
            *({"target_label": label, "source_labels": [meta + name]} for label, name in usual.items()),
            *own,
        ],
    }


@pytest.fixture
def query(chart, cluster):
    chart.apply(PLAIN | {"enforce": True})
    options = "--set=image.repository=devhook", "--api-versions=monitoring.coreos.com/v1"
    by_kind = {
        each["kind"]: each
        for each in yaml.safe_load_all(chart.helm("template", "devhook", chart.path, *options).stdout)
    }
    node = cluster.node
    config = {
        "global": {"scrape_interval": "3s", "evaluation_interval": "1s"},
        "rule_files": [node.write("/tmp/rules.yaml", json.dumps(by_kind["PrometheusRule"]["spec"]))],
        "scrape_configs": [scrape_config(by_kind["PodMonitor"])],
    }
    node.start(
        "prometheus",
        f"{node.repo}/{need_tool('prometheus-whole/bin/prometheus').relative_to(REPO)}",
        f"--config.file={node.write('/tmp/prometheus.yaml', json.dumps(config))}",
        "--storage.tsdb.path=/tmp/prometheus",
        f"--web.listen-address={SERVER}",
    )

    def ask(expression):
        answer = chart.fetch(f"/api/v1/query?{urlencode({'query': expression})}", SERVER)
        return json.loads(answer)["data"]["result"] if answer else []

    yield ask
    print(node.log("prometheus"))
    node.stop("prometheus")
    nvml_reports(node, gpu_node())


def test_each_query_of_the_dashboard_returns_data_and_alerts_follow(chart, cluster, query):
    dashboard = json.loads(
        cluster.get("configmap", "devhook-dashboard", "-n", NAMESPACE)["data"]["devhook.json"]
    )
    pod = Pod(cluster, runtime=GPU_CLASS, NVIDIA_VISIBLE_DEVICES=gpu_node().nvml[0]["uuid"]).running()
    eventually(lambda: query("devhook_gpu_idle_power_estimate_watts"), "a scrape of idle GPUs")
    (holder,) = (
        each
        for each in json.loads(chart.devhook("ps", "--json").stdout)["containers"]
        if each["pod"] == pod.name
    )
    nvml_reports(cluster.node, gpu_node(), watts=70, processes=[(holder["pid"], 1 << 30, 80)])
    Pod(cluster, PARTIAL).refusal()

    with cluster.without("/dev/infiniband/uverbs1"):
        eventually(lambda: query(f'ALERTS{{alertname="DevhookNodeFault", node="{NAME}"}}'), "the alert")
        queries = [
            target["expr"].replace("$node", NAME)
            for panel in dashboard["panels"]
            for target in panel["targets"]
        ]
        answers = {
            each: eventually(lambda each=each: query(each), f"data for {each}", 20) for each in queries
        }

    ((share,),) = (answer for each, answer in answers.items() if "container_gpu_power" in each)
    assert (share["metric"], share["value"][1]) == ({"namespace": "default", "pod": pod.name}, "60")
    assert query('ALERTS{alertname="DevhookRefusals"}') and not query('ALERTS{alertname="DevhookAgentDown"}')
    series, label = re.fullmatch(
        r"label_values\((.*), (\w+)\)", dashboard["templating"]["list"][1]["query"]
    ).groups()
    assert [each["metric"][label] for each in query(series)] == [NAME]
