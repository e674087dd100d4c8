/* The stand-in for NVML, with its lines from a script, so that they can follow containers that come and go. */
#include <stdio.h>

#define fopen(path, mode) popen("/usr/bin/stand-in-nvml", mode)
#define fclose pclose
#include "nvml.c"
