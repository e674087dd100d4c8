"""The layouts and numbers of libfabric that a message to oneself needs. Later versions only add to them."""

from ctypes import POINTER, c_char, c_char_p, c_int, c_size_t, c_uint64, c_void_p

from devhook.probe.ways import struct

_SPARE = c_char * 128

MSG, RECV, SEND, HMEM, CONTEXT2, CONTEXT = 1 << 1, 1 << 10, 1 << 11, 1 << 47, 1 << 52, 1 << 59
MR_LOCAL, MR_VIRT_ADDR, MR_ALLOCATED, MR_PROV_KEY = 1 << 2, 1 << 4, 1 << 5, 1 << 6
MR_ENDPOINT, MR_HMEM = 1 << 9, 1 << 10
EP_RDM, CQ_FORMAT_CONTEXT, ENABLE, EAGAIN, EAVAIL = 3, 1, 6, 11, 259
HMEM_CUDA, HMEM_ROCR = 1, 2

EndpointAttributes = struct("fi_ep_attr", type=c_int)
DomainAttributes = struct(
    "fi_domain_attr", domain=c_void_p, name=c_char_p, _modes=c_int * 4, av_type=c_int, mr_mode=c_int
)
FabricAttributes = struct("fi_fabric_attr", fabric=c_void_p, name=c_char_p, prov_name=c_char_p)
Info = struct(
    "fi_info",
    next=c_void_p,
    caps=c_uint64,
    mode=c_uint64,
    _addresses=c_void_p * 8,
    ep_attr=POINTER(EndpointAttributes),
    domain_attr=POINTER(DomainAttributes),
    fabric_attr=POINTER(FabricAttributes),
)
VectorAttributes = struct("fi_av_attr", type=c_int, _rest=_SPARE)
QueueAttributes = struct("fi_cq_attr", size=c_size_t, flags=c_uint64, format=c_int, _rest=_SPARE)
RegionAttributes = struct(
    "fi_mr_attr",
    mr_iov=c_void_p,
    iov_count=c_size_t,
    access=c_uint64,
    _keys=c_uint64 * 5,
    iface=c_int,
    device=c_uint64,
    _rest=_SPARE,
)
Region = struct("fid_mr", _fid=c_void_p * 3, mem_desc=c_void_p)
Error = struct("fi_cq_err_entry", _entry=c_uint64 * 7, err=c_int, prov_errno=c_int, _rest=_SPARE)

# An object's functions are in tables. By the header's name for each: which of the object's words leads to
# its table, and which of the table's words to the function.
METHODS = {
    "fid.ops.bind": (2, 2),
    "fid.ops.control": (2, 3),
    "fid_fabric.ops.domain": (3, 1),
    "fid_domain.ops.av_open": (3, 1),
    "fid_domain.ops.cq_open": (3, 2),
    "fid_domain.ops.endpoint": (3, 3),
    "fid_domain.mr.regattr": (4, 3),
    "fid_av.ops.insert": (3, 1),
    "fid_cq.ops.read": (3, 1),
    "fid_cq.ops.readerr": (3, 3),
    "fid_ep.cm.getname": (4, 2),
    "fid_ep.msg.recv": (5, 1),
    "fid_ep.msg.send": (5, 4),
}
