/* The process's one ComEx. */
#include "comex/internal.h"

struct keel_comex keel_comex;

int comex_initialized(void)
{
    return keel_comex.group_count > 0;
}
