"""The layouts and numbers of libibverbs that a loopback write needs."""

from ctypes import c_char, c_char_p, c_int, c_size_t, c_uint8, c_uint16, c_uint32, c_uint64, c_void_p

from devhook.probe.ways import struct

_SPARE = c_char * 128

ACCESS_LOCAL_WRITE, ACCESS_REMOTE_WRITE = 1, 2
TRANSPORT_IWARP, PORT_ACTIVE, LINK_LAYER_ETHERNET, QPF_GRH_REQUIRED = 1, 4, 2, 1
QPT_RC, QPS_INIT, QPS_RTR, QPS_RTS = 2, 1, 2, 3
WR_RDMA_WRITE, SEND_SIGNALED = 0, 2
QP_STATE, QP_ACCESS_FLAGS, QP_PKEY_INDEX, QP_PORT, QP_AV, QP_PATH_MTU = (
    1,
    1 << 3,
    1 << 4,
    1 << 5,
    1 << 7,
    1 << 8,
)
QP_TIMEOUT, QP_RETRY_CNT, QP_RNR_RETRY, QP_RQ_PSN = 1 << 9, 1 << 10, 1 << 11, 1 << 12
QP_MAX_QP_RD_ATOMIC, QP_MIN_RNR_TIMER, QP_SQ_PSN = 1 << 13, 1 << 15, 1 << 16
QP_MAX_DEST_RD_ATOMIC, QP_DEST_QPN = 1 << 17, 1 << 20

Gid = c_uint8 * 16
Device = struct(
    "ibv_device",
    _ops=c_void_p * 2,
    node_type=c_int,
    transport_type=c_int,
    name=c_char * 64,
    _paths=c_char * 320,
    ibdev_path=c_char * 256,
)
Operations = struct(
    "ibv_context_ops", _before=c_void_p * 11, poll_cq=c_void_p, _between=c_void_p * 13, post_send=c_void_p
)
Context = struct("ibv_context", device=c_void_p, ops=Operations)
DeviceAttributes = struct("ibv_device_attr", _before=c_char * 227, phys_port_cnt=c_uint8, _rest=_SPARE)
Port = struct(
    "ibv_port_attr",
    state=c_int,
    max_mtu=c_int,
    active_mtu=c_int,
    gid_tbl_len=c_int,
    _limits=c_char * 18,
    lid=c_uint16,
    _link=c_char * 10,
    link_layer=c_uint8,
    flags=c_uint8,
    _rest=_SPARE,
)
Region = struct(
    "ibv_mr", _owners=c_void_p * 3, length=c_size_t, handle=c_uint32, lkey=c_uint32, rkey=c_uint32
)
Capacity = struct(
    "ibv_qp_cap",
    max_send_wr=c_uint32,
    max_recv_wr=c_uint32,
    max_send_sge=c_uint32,
    max_recv_sge=c_uint32,
    max_inline_data=c_uint32,
)
NewPair = struct(
    "ibv_qp_init_attr",
    qp_context=c_char_p,
    send_cq=c_void_p,
    recv_cq=c_void_p,
    srq=c_void_p,
    cap=Capacity,
    qp_type=c_int,
    _rest=_SPARE,
)
Pair = struct("ibv_qp", _owners=c_void_p * 6, handle=c_uint32, qp_num=c_uint32)
Route = struct(
    "ibv_global_route",
    _aligned=c_uint64 * 0,
    dgid=Gid,
    flow_label=c_uint32,
    sgid_index=c_uint8,
    hop_limit=c_uint8,
)
Address = struct(
    "ibv_ah_attr", grh=Route, dlid=c_uint16, _path=c_uint8 * 3, is_global=c_uint8, port_num=c_uint8
)
PairAttributes = struct(
    "ibv_qp_attr",
    qp_state=c_int,
    cur_qp_state=c_int,
    path_mtu=c_int,
    _numbers=c_uint32 * 4,
    dest_qp_num=c_uint32,
    qp_access_flags=c_uint32,
    cap=Capacity,
    ah_attr=Address,
    alt_ah_attr=Address,
    pkey_index=c_uint16,
    _draining=c_uint8 * 4,
    max_rd_atomic=c_uint8,
    max_dest_rd_atomic=c_uint8,
    min_rnr_timer=c_uint8,
    port_num=c_uint8,
    timeout=c_uint8,
    retry_cnt=c_uint8,
    rnr_retry=c_uint8,
    _rest=_SPARE,
)
Piece = struct("ibv_sge", addr=c_uint64, length=c_uint32, lkey=c_uint32)
Work = struct(
    "ibv_send_wr",
    wr_id=c_uint64,
    next=c_void_p,
    sg_list=c_void_p,
    num_sge=c_int,
    opcode=c_int,
    send_flags=c_uint32,
    imm_data=c_uint32,
    wr__rdma__remote_addr=c_uint64,
    wr__rdma__rkey=c_uint32,
    _rest=_SPARE,
)
Completion = struct("ibv_wc", wr_id=c_uint64, status=c_int, opcode=c_int, vendor_err=c_uint32, _rest=_SPARE)
