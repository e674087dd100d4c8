/* Makes the real libibverbs load its providers on a machine with no adapter, and prints what it loaded. */
#define _GNU_SOURCE
#include <link.h>
#include <stdio.h>

void *ibv_get_device_list(int *count);

static int print(struct dl_phdr_info *object, size_t size, void *unused)
{
    puts(object->dlpi_name);
    return 0;
}

/* Takes libc's place, so that libibverbs asks the image's made-up sysfs and not this machine's netlink. */
int socket(int domain, int type, int protocol)
{
    return -1;
}

int main(void)
{
    int count;
    ibv_get_device_list(&count);
    return dl_iterate_phdr(print, NULL);
}
