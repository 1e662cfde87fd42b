/* The kernels for any CPU. */
#define INSTRUCTIONS "portable"
#include "all_kernels.h"

const Kernels *portable_kernels(void) { return &kernels; }
