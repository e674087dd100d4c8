"""Stands in for a device plugin: device_plugin.py RESOURCE NODE..., or RESOURCE VARIABLE ID...

It offers the kubelet twenty of that resource, each of which is those nodes. Or it offers those ids, and
gives a container only the variable that names its own.
"""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import grpc

from devhook.agent.messages import define

DIRECTORY = "/var/lib/kubelet/device-plugins"
API = define(
    {
        "Registration": {"version": (1, "string"), "endpoint": (2, "string"), "resource": (3, "string")},
        "Offer": {"devices": (1, "Device[]")},
        "Device": {"id": (1, "string"), "health": (2, "string")},
        "Allocation": {"containers": (1, "Container[]")},
        "Container": {"env": (1, "Variable[]"), "nodes": (3, "Node[]")},
        "Variable": {"key": (1, "string"), "value": (2, "string")},
        "Request": {"containers": (1, "Choice[]")},
        "Choice": {"ids": (1, "string[]")},
        "Node": {"inside": (1, "string"), "outside": (2, "string"), "access": (3, "string")},
    }
)


def serve(resource, *words):
    by_node = words[0].startswith("/")

    def offer(request, context):
        devices = [{"id": str(each), "health": "Healthy"} for each in (range(20) if by_node else words[1:])]
        yield API.Offer(devices=devices).SerializeToString()
        threading.Event().wait()

    def allocate(request, context):
        env = [{"key": words[0], "value": ",".join(API.Request.FromString(request).containers[0].ids)}]
        nodes = [{"inside": path, "outside": path, "access": "rw"} for path in words]
        return API.Allocation(containers=[{"nodes": nodes} if by_node else {"env": env}]).SerializeToString()

    methods = {
        "GetDevicePluginOptions": grpc.unary_unary_rpc_method_handler(lambda request, context: b""),
        "ListAndWatch": grpc.unary_stream_rpc_method_handler(offer),
        "Allocate": grpc.unary_unary_rpc_method_handler(allocate),
    }
    endpoint = f"{resource.rpartition('/')[2]}.sock"
    server = grpc.server(
        ThreadPoolExecutor(4), [grpc.method_handlers_generic_handler("v1beta1.DevicePlugin", methods)]
    )
    server.add_insecure_port(f"unix://{DIRECTORY}/{endpoint}")
    server.start()
    register = grpc.insecure_channel(f"unix://{DIRECTORY}/kubelet.sock").unary_unary(
        "/v1beta1.Registration/Register"
    )
    registration = API.Registration(version="v1beta1", endpoint=endpoint, resource=resource)
    register(registration.SerializeToString(), wait_for_ready=True)
    server.wait_for_termination()


if __name__ == "__main__":
    serve(*sys.argv[1:])
