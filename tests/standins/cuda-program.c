/* Loads libcuda by its SONAME, as the CUDA runtime does. */
#include <dlfcn.h>
#include <stdio.h>

int main(void)
{
    void *library = dlopen("libcuda.so.1", RTLD_NOW);
    int version;

    if (!library)
        return puts(dlerror()), 1;
    ((int (*)(int *))dlsym(library, "cuDriverGetVersion"))(&version);
    printf("CUDA %d\n", version);
    return 0;
}
