// SPDX-License-Identifier: GPL-2.0
/*
 * A stand-in InfiniBand adapter, for tests only.
 *
 * Bound to any PCI function through driver_override, it registers with the RDMA core, which then
 * creates the same sysfs entries and uverbs, umad and issm nodes as for a real card. It never
 * touches the function and moves no data.
 */
#include <linux/module.h>
#include <linux/pci.h>
#include <linux/slab.h>
#include <linux/version.h>
#include <rdma/ib_mad.h>
#include <rdma/ib_verbs.h>

#define QUEUE_DEPTH 4096
#define LINK_LOCAL_PREFIX 0xfe80000000000000ULL
#define LOCALLY_ADMINISTERED_GUID 0x0200000000000000ULL

static unsigned int ports = 1;
module_param(ports, uint, 0644);
MODULE_PARM_DESC(ports, "Number of ports on the next function to be bound");

/* The core allocates these itself, and insists on a driver type around each of its own. */
struct standin_device { struct ib_device core; };
struct standin_context { struct ib_ucontext core; };
struct standin_pd { struct ib_pd core; };
struct standin_cq { struct ib_cq core; };
struct standin_qp { struct ib_qp core; };

static int standin_query_device(struct ib_device *device, struct ib_device_attr *attr,
				struct ib_udata *udata)
{
	attr->max_cqe = QUEUE_DEPTH;
	attr->max_qp_wr = QUEUE_DEPTH;
	attr->max_recv_sge = 2;
	attr->max_send_sge = 2;
	attr->max_pkeys = 1;
	return 0;
}

static int standin_query_port(struct ib_device *device, u32 port, struct ib_port_attr *attr)
{
	/* On an active port the core would send queries that nothing here answers. */
	attr->state = IB_PORT_DOWN;
	attr->phys_state = IB_PORT_PHYS_STATE_POLLING;
	attr->active_speed = IB_SPEED_EDR;
	attr->active_width = IB_WIDTH_4X;
	attr->active_mtu = IB_MTU_4096;
	attr->max_mtu = IB_MTU_4096;
	attr->gid_tbl_len = 1;
	attr->pkey_tbl_len = 1;
	return 0;
}

static int standin_get_port_immutable(struct ib_device *device, u32 port,
				      struct ib_port_immutable *fixed)
{
	/* These capabilities are what earns the port its umad and issm nodes. */
	fixed->core_cap_flags = RDMA_CORE_PORT_IBA_IB;
	fixed->max_mad_size = IB_MGMT_MAD_SIZE;
	fixed->gid_tbl_len = 1;
	fixed->pkey_tbl_len = 1;
	return 0;
}

static int standin_query_gid(struct ib_device *device, u32 port, int index, union ib_gid *gid)
{
	gid->global.subnet_prefix = cpu_to_be64(LINK_LOCAL_PREFIX);
	gid->global.interface_id = cpu_to_be64(be64_to_cpu(device->node_guid) + port);
	return 0;
}

static int standin_query_pkey(struct ib_device *device, u32 port, u16 index, u16 *pkey)
{
	*pkey = IB_DEFAULT_PKEY_FULL;
	return 0;
}

static int standin_create_qp(struct ib_qp *qp, struct ib_qp_init_attr *attr, struct ib_udata *udata)
{
	/* InfiniBand fixes the numbers of the two management queue pairs. */
	qp->qp_num = attr->qp_type == IB_QPT_SMI ? 0 : 1;
	return 0;
}

static struct ib_mr *standin_get_dma_mr(struct ib_pd *pd, int access)
{
	struct ib_mr *region = kzalloc(sizeof(*region), GFP_KERNEL);

	return region ? region : ERR_PTR(-ENOMEM);
}

static struct ib_mr *standin_reg_user_mr(struct ib_pd *pd, u64 start, u64 length, u64 address,
					 int access, struct ib_udata *udata)
{
	return ERR_PTR(-EOPNOTSUPP);
}

static int standin_dereg_mr(struct ib_mr *region, struct ib_udata *udata)
{
	kfree(region);
	return 0;
}

static void standin_release_context(struct ib_ucontext *context)
{
}

#define SUCCEEDS(verb, ...) static int standin_##verb(__VA_ARGS__) { return 0; }

SUCCEEDS(alloc_ucontext, struct ib_ucontext *context, struct ib_udata *udata)
SUCCEEDS(modify_port, struct ib_device *device, u32 port, int mask, struct ib_port_modify *change)
SUCCEEDS(alloc_pd, struct ib_pd *pd, struct ib_udata *udata)
SUCCEEDS(dealloc_pd, struct ib_pd *pd, struct ib_udata *udata)
#if LINUX_VERSION_CODE < KERNEL_VERSION(6, 11, 0)
SUCCEEDS(create_cq, struct ib_cq *cq, const struct ib_cq_init_attr *attr, struct ib_udata *udata)
#else
SUCCEEDS(create_cq, struct ib_cq *cq, const struct ib_cq_init_attr *attr,
	 struct uverbs_attr_bundle *bundle)
#endif
SUCCEEDS(destroy_cq, struct ib_cq *cq, struct ib_udata *udata)
SUCCEEDS(poll_cq, struct ib_cq *cq, int count, struct ib_wc *completions)
SUCCEEDS(req_notify_cq, struct ib_cq *cq, enum ib_cq_notify_flags flags)
SUCCEEDS(modify_qp, struct ib_qp *qp, struct ib_qp_attr *attr, int mask, struct ib_udata *udata)
SUCCEEDS(destroy_qp, struct ib_qp *qp, struct ib_udata *udata)
SUCCEEDS(post_send, struct ib_qp *qp, const struct ib_send_wr *work, const struct ib_send_wr **bad)
SUCCEEDS(post_recv, struct ib_qp *qp, const struct ib_recv_wr *work, const struct ib_recv_wr **bad)

static const struct ib_device_ops standin_ops = {
	.owner = THIS_MODULE,
	.driver_id = RDMA_DRIVER_UNKNOWN,
	.uverbs_abi_ver = 1,

	.alloc_pd = standin_alloc_pd,
	.alloc_ucontext = standin_alloc_ucontext,
	.create_cq = standin_create_cq,
	.create_qp = standin_create_qp,
	.dealloc_pd = standin_dealloc_pd,
	.dealloc_ucontext = standin_release_context,
	.dereg_mr = standin_dereg_mr,
	.destroy_cq = standin_destroy_cq,
	.destroy_qp = standin_destroy_qp,
	/* Without this the core refuses to move the device to another network namespace. */
	.disassociate_ucontext = standin_release_context,
	.get_dma_mr = standin_get_dma_mr,
	.get_port_immutable = standin_get_port_immutable,
	.modify_port = standin_modify_port,
	.modify_qp = standin_modify_qp,
	.poll_cq = standin_poll_cq,
	.post_recv = standin_post_recv,
	.post_send = standin_post_send,
	.query_device = standin_query_device,
	.query_gid = standin_query_gid,
	.query_pkey = standin_query_pkey,
	.query_port = standin_query_port,
	.reg_user_mr = standin_reg_user_mr,
	.req_notify_cq = standin_req_notify_cq,

	INIT_RDMA_OBJ_SIZE(ib_cq, standin_cq, core),
	INIT_RDMA_OBJ_SIZE(ib_pd, standin_pd, core),
	INIT_RDMA_OBJ_SIZE(ib_qp, standin_qp, core),
	INIT_RDMA_OBJ_SIZE(ib_ucontext, standin_context, core),
};

static int standin_probe(struct pci_dev *function, const struct pci_device_id *id)
{
	struct standin_device *standin = ib_alloc_device(standin_device, core);
	struct ib_device *device;
	int error;

	if (!standin)
		return -ENOMEM;

	device = &standin->core;
	device->dev.parent = &function->dev;
	device->node_type = RDMA_NODE_IB_CA;
	device->node_guid = cpu_to_be64(LOCALLY_ADMINISTERED_GUID | pci_dev_id(function) << 8);
	device->phys_port_cnt = ports;
	device->num_comp_vectors = 1;
	ib_set_device_ops(device, &standin_ops);

	error = ib_register_device(device, "standin_%d", NULL);
	if (error) {
		ib_dealloc_device(device);
		return error;
	}
	pci_set_drvdata(function, device);
	return 0;
}

static void standin_remove(struct pci_dev *function)
{
	struct ib_device *device = pci_get_drvdata(function);

	ib_unregister_device(device);
	ib_dealloc_device(device);
}

static struct pci_driver standin_driver = {
	.name = KBUILD_MODNAME,
	.probe = standin_probe,
	.remove = standin_remove,
};
module_pci_driver(standin_driver);

MODULE_DESCRIPTION("Stand-in InfiniBand adapter for tests");
MODULE_LICENSE("GPL");
