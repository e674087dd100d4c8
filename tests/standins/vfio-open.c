/* vfio-open GROUP_NODE DEVICE: does what a VMM does to get a device's descriptor. */
#include <errno.h>
#include <fcntl.h>
#include <linux/vfio.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>

static int must(int result, const char *step)
{
    if (result < 0) {
        printf("%s: %s\n", step, strerror(errno));
        exit(1);
    }
    return result;
}

int main(int argc, char **argv)
{
    int container = must(open("/dev/vfio/vfio", O_RDWR), "container");
    int group = must(open(argv[1], O_RDWR), "group");

    must(ioctl(group, VFIO_GROUP_SET_CONTAINER, &container), "set container");
    must(ioctl(container, VFIO_SET_IOMMU, VFIO_TYPE1v2_IOMMU), "set IOMMU");
    must(ioctl(group, VFIO_GROUP_GET_DEVICE_FD, argv[2]), "get device");
    return puts("device descriptor") < 0;
}
