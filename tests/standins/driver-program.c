/* Reaches the driver as programs do: `driver-program cuda|opencl|vulkan|egl|LIBRARY...`.
 * With no GPU the loaders' calls fail, but only after they have loaded the vendor's library. */
#include <dlfcn.h>
#include <link.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static void *load(const char *name)
{
    void *library = dlopen(name, RTLD_NOW);

    if (!library)
        puts(dlerror()), exit(1);
    return library;
}

#define CALL(library, function, ...) ((long (*)())dlsym(load(library), function))(__VA_ARGS__)

int main(int count, char **words)
{
    int number;

    while (--count) {
        const char *word = *++words;

        if (!strcmp(word, "cuda")) {
            CALL("libcuda.so.1", "cuDriverGetVersion", &number);
            printf("CUDA %d\n", number);
        } else if (!strcmp(word, "opencl")) {
            CALL("libOpenCL.so.1", "clGetPlatformIDs", 0, NULL, &number);
        } else if (!strcmp(word, "vulkan")) {
            CALL("libvulkan.so.1", "vkEnumerateInstanceExtensionProperties", NULL, &number, NULL);
        } else if (!strcmp(word, "egl")) {
            CALL("libEGL.so.1", "eglGetDisplay", NULL);
        } else {
            printf("%s\n", ((struct link_map *)load(word))->l_name);
        }
    }
    return 0;
}
