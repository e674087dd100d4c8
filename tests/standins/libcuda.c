/* A stand-in for libcuda.so.1. It needs no libc, so any image's loader takes it. */
#ifndef VERSION
#define VERSION 12040
#endif

int cuDriverGetVersion(int *version)
{
    *version = VERSION;
    return 0;
}
