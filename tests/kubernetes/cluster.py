"""A real control plane, kubelet and containerd on one simulated node, with RBAC enforced."""

import json
import os
from contextlib import contextmanager

from devhook.samples import gpu_node
from tests.support.driver import install_libraries, nvml_reports
from tests.support.oci import PROBE
from tests.support.routes import plugin_nodes
from tests.support.tools import need
from tests.support.waiting import eventually

from .images import JOB, build_images
from .node import ADDRESS, API_ADDRESS, KUBECONFIG, NAME, SERVICES, Node

PKI = "/srv/work/pki"
# The first adapter with all that it needs, and the second without rdma_cm.
WHOLE, PARTIAL = "example.com/whole", "example.com/partial"
# Any GPU, by its variable alone, which only the runtime of that class acts on.
GPU, GPU_CLASS = "example.com/gpu", "gpus"
RESOURCES = {
    WHOLE: plugin_nodes(0),
    PARTIAL: plugin_nodes(1)[:1],
    GPU: ["NVIDIA_VISIBLE_DEVICES", *(gpu["uuid"] for gpu in gpu_node().nvml)],
}
GPU_RUNTIME = """#!/bin/sh
case " $* " in *" create "*) {python} -B {repo}/tests/standins/gpu_runtime.py "$@" || exit ;; esac
exec runc "$@"
"""
# containerd starts with a low soft limit, for kubernetes.tune to lift.
MEMLOCK_KIB = 64, 4096
API_SERVER = f"""
kube-apiserver --etcd-servers=http://127.0.0.1:2379 --cert-dir={PKI} --secure-port=443
--advertise-address={ADDRESS} --endpoint-reconciler-type=none --service-cluster-ip-range={SERVICES}
--token-auth-file={PKI}/tokens --authorization-mode=RBAC --allow-privileged
--service-account-key-file={PKI}/accounts.key --service-account-signing-key-file={PKI}/accounts.key
--service-account-issuer=https://cluster.invalid --disable-admission-plugins=TaintNodesByCondition
--enable-admission-plugins=EventRateLimit --admission-control-config-file={PKI}/admission.json
"""
# Beyond this, it answers an Event with 429.
EVENT_LIMIT = {
    "apiVersion": "eventratelimit.admission.k8s.io/v1alpha1",
    "kind": "Configuration",
    "limits": [{"type": "SourceAndObject", "qps": 10, "burst": 200}],
}
CONTROLLER_MANAGER = f"""
kube-controller-manager --kubeconfig={KUBECONFIG} --leader-elect=false --secure-port=0
--controllers=daemonset,job,garbagecollector,serviceaccount,root-ca-cert-publisher
--root-ca-file={PKI}/apiserver.crt
"""
CONTAINERD = f"""\
version = 2
imports = ["/etc/containerd/conf.d/*.toml"]

[plugins."io.containerd.nri.v1.nri"]
  disable = false

[plugins."io.containerd.grpc.v1.cri"]
  sandbox_image = "{JOB}"
  # These need what a test machine may lack.
  restrict_oom_score_adj = true
  disable_apparmor = true
  disable_hugetlb_controller = true
  enable_cdi = true
  [plugins."io.containerd.grpc.v1.cri".containerd.runtimes.runc]
    runtime_type = "io.containerd.runc.v2"
  [plugins."io.containerd.grpc.v1.cri".containerd.runtimes.{GPU_CLASS}]
    runtime_type = "io.containerd.runc.v2"
    [plugins."io.containerd.grpc.v1.cri".containerd.runtimes.{GPU_CLASS}.options]
      BinaryName = "/srv/work/gpu-runtime"
  [plugins."io.containerd.grpc.v1.cri".cni]
    bin_dir = "/usr/lib/cni"
"""
NETWORK = {
    "cniVersion": "1.0.0",
    "name": "pods",
    "plugins": [
        {
            "type": "ptp",
            "ipam": {"type": "host-local", "subnet": "203.0.113.0/24", "routes": [{"dst": "0.0.0.0/0"}]},
        }
    ],
}
KUBELET = {
    "apiVersion": "kubelet.config.k8s.io/v1beta1",
    "kind": "KubeletConfiguration",
    "authentication": {"anonymous": {"enabled": True}, "webhook": {"enabled": False}},
    "authorization": {"mode": "AlwaysAllow"},
    "cgroupDriver": "cgroupfs",
    "failCgroupV1": False,
    "failSwapOn": False,
    "oomScoreAdj": 0,
    "maxOpenFiles": 4096,
    "makeIPTablesUtilChains": False,
    "localStorageCapacityIsolation": False,
    "resolvConf": "",
    "evictionHard": {"memory.available": "10Mi"},
    "imageGCHighThresholdPercent": 100,
    "imageGCLowThresholdPercent": 99,
    "nodeStatusUpdateFrequency": "1s",
    "cpuManagerPolicy": "static",
    "cpuManagerReconcilePeriod": "1s",
    "reservedSystemCPUs": "0",
}


def manifest(version, kind, name, labels=None, **fields):
    return {"apiVersion": version, "kind": kind, "metadata": {"name": name, "labels": labels}, **fields}


class Cluster:
    socket = "/run/containerd/containerd.sock"

    def __init__(self, cleanup):
        self.node = node = Node(cleanup, gpu_node())
        install_libraries(node)
        nvml_reports(node, gpu_node())
        self._start_api_server()
        self.images = build_images(node)
        node.run("sh", "-c", "rm -rf /etc/cni/net.d", check=True)
        node.write("/etc/cni/net.d/pods.conflist", json.dumps(NETWORK))
        node.write("/srv/work/gpu-runtime", GPU_RUNTIME.format(python=node.python, repo=node.repo), 0o755)
        self.set_up_runtime()
        eventually(
            lambda: node.tool("kubectl", "get", "--raw=/readyz", check=False).returncode == 0, "the API"
        )
        node.start("controllers", *CONTROLLER_MANAGER.split())
        options = [f"--kubeconfig={KUBECONFIG}"]
        node.start("scheduler", "kube-scheduler", *options, "--leader-elect=false", "--secure-port=0")
        config = json.dumps(KUBELET | {"containerRuntimeEndpoint": f"unix://{self.socket}"})
        options += [f"--config={node.write('/etc/kubelet.json', config)}", f"--node-ip={ADDRESS}"]
        node.start("kubelet", "kubelet", *options)
        eventually(node.path("/var/lib/kubelet/device-plugins/kubelet.sock").exists, "the kubelet")
        plugin = f"{node.repo}/tests/standins/device_plugin.py"
        for resource, paths in RESOURCES.items():
            node.start(os.path.basename(resource), node.python, "-B", plugin, resource, *paths)
        self.kubectl("create", "namespace", "team-a")
        self.create(manifest("node.k8s.io/v1", "RuntimeClass", GPU_CLASS, handler=GPU_CLASS))
        eventually(lambda: self._is_ready(self.get("node", NAME)), "a ready node that has the resources")
        eventually(lambda: self.get("serviceaccount", "default", "-n", "team-a"), "the controllers")

    def _start_api_server(self):
        node, token = self.node, os.urandom(16).hex()
        node.write(f"{PKI}/tokens", f"{token},admin,1,system:masters\n")
        node.tool(need("openssl"), "genrsa", "-out", f"{PKI}/accounts.key", "2048")
        server = {"server": f"https://{API_ADDRESS}", "certificate-authority": f"{PKI}/apiserver.crt"}
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": "test",
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "admin"}}],
            "clusters": [{"name": "test", "cluster": server}],
            "users": [{"name": "admin", "user": {"token": token}}],
        }
        node.write(KUBECONFIG, json.dumps(config), 0o600)
        admission = {"apiVersion": "apiserver.config.k8s.io/v1", "kind": "AdmissionConfiguration"}
        admission["plugins"] = [{"name": "EventRateLimit", "configuration": EVENT_LIMIT}]
        node.write(f"{PKI}/admission.json", json.dumps(admission))
        node.start("etcd", "etcd", "--data-dir=/var/lib/etcd")
        node.start("api", *API_SERVER.split())

    @staticmethod
    def _is_ready(node):
        status = node.get("status", {})
        is_ready = any((c["type"], c["status"]) == ("Ready", "True") for c in status.get("conditions", ()))
        return is_ready and all(status["allocatable"].get(each, "0") != "0" for each in RESOURCES)

    def set_up_runtime(self):
        self.node.write("/etc/containerd/config.toml", CONTAINERD)
        self.start_runtime()
        self.node.tool("ctr", "-n", "k8s.io", "images", "import", self.images)

    def start_runtime(self):
        soft, hard = (kib << 10 for kib in MEMLOCK_KIB)
        self.node.start("runtime", "prlimit", f"--memlock={soft}:{hard}", "containerd")
        eventually(lambda: self.node.tool("ctr", "version", check=False).returncode == 0, "containerd")

    def restart_runtime(self):
        self.node.stop("runtime")
        self.start_runtime()

    def kubectl(self, *arguments, **options):
        return self.node.tool("kubectl", *arguments, **options)

    def create(self, *manifests):
        self.kubectl("create", "-f", "-", stdin="\n".join(map(json.dumps, manifests)))

    def get(self, *arguments):
        return json.loads(self.kubectl("get", "--ignore-not-found", "-o", "json", *arguments).stdout or "{}")

    def condition(self, kind="DevhookDeviceFault"):
        return next(
            (each for each in self.get("node", NAME)["status"]["conditions"] if each["type"] == kind), {}
        )

    @contextmanager
    def without(self, path):
        """One of the host's nodes is missing."""
        node, kept = self.node.path(path), self.node.path("/dev/.kept")
        node.rename(kept)
        try:
            yield
        finally:
            kept.rename(node)

    def remove_pods(self):
        for namespace in ("default", "team-a"):
            self.kubectl("delete", "pods", "--all", "-n", namespace, "--wait=false")


class Pod:
    """It has the simulated host's /sys, since a fresh one would be the real machine's."""

    def __init__(
        self,
        cluster,
        resource=None,
        namespace="default",
        image=JOB,
        resources=None,
        runtime=None,
        command=None,
        **env,
    ):
        self.cluster, self.namespace, self.name = cluster, namespace, f"job-{os.urandom(3).hex()}"
        resources = dict(resources or {})
        resources["limits"] = resources.get("limits", {}) | ({resource: 1} if resource else {})
        container = {
            "name": "main",
            "image": image,
            "imagePullPolicy": "Never",
            "command": command and ["sh", "-c", command],
            "env": [{"name": name, "value": value} for name, value in env.items()],
            "resources": resources,
            "volumeMounts": [{"name": "sys", "mountPath": "/sys", "readOnly": True}],
        }
        spec = {
            "containers": [container],
            "volumes": [{"name": "sys", "hostPath": {"path": "/sys"}}],
            "terminationGracePeriodSeconds": 1,
            "runtimeClassName": runtime,
        }
        self.kubectl("create", "-f", "-", stdin=json.dumps(manifest("v1", "Pod", self.name, spec=spec)))

    def kubectl(self, *arguments, **options):
        return self.cluster.kubectl("-n", self.namespace, *arguments, **options)

    def status(self):
        return self.cluster.get("pod", self.name, "-n", self.namespace)["status"].get(
            "containerStatuses", [{}]
        )[0]

    @property
    def container(self):
        return self.status()["containerID"].partition("//")[2]

    def hooks(self):
        bundle = self.cluster.node.path(
            f"/run/containerd/io.containerd.runtime.v2.task/k8s.io/{self.container}"
        )
        stages = json.loads((bundle / "config.json").read_text()).get("hooks") or {}
        return [hook for hooks in stages.values() for hook in hooks]

    def running(self):
        eventually(lambda: "running" in self.status().get("state", {}), f"{self.name} to run")
        return self

    def refusal(self):
        return eventually(
            lambda: "refusing to start" in (status := json.dumps(self.status())) and status,
            f"{self.name} to be refused",
        )

    def exec(self, script=PROBE):
        return self.kubectl("exec", self.name, "--", "sh", "-c", script)

    def events(self):
        """devhook's, each as its reason and message."""
        selector = f"--field-selector=source=devhook,involvedObject.name={self.name}"
        found = self.cluster.get("events", "-n", self.namespace, selector).get("items", [])
        return [(event["reason"], event["message"]) for event in found]

    def await_event(self, reason, text):
        return eventually(
            lambda: [said for why, said in self.events() if why == reason and text in said],
            f"an Event about {text}",
        )
