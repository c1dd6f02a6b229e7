/* strdup, asprintf, fopen and the like come here too, from inside the C library. */
#include <stdlib.h>

#include "choice.h"

/* NOLINTBEGIN(bugprone-macro-parentheses) */
#define ALLOCATION(name, parameters, ...)                                                                    \
    EXPORTED void *name parameters                                                                           \
    {                                                                                                        \
        return allocation_fails(#name) ? NULL : NEXT(name)(__VA_ARGS__);                                     \
    }
/* NOLINTEND(bugprone-macro-parentheses) */

ALLOCATION(malloc, (size_t size), size)
ALLOCATION(calloc, (size_t count, size_t size), count, size)
ALLOCATION(realloc, (void *memory, size_t size), memory, size)
ALLOCATION(aligned_alloc, (size_t alignment, size_t size), alignment, size)
