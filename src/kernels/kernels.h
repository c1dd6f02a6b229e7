/* Element-wise reductions in the one order that keel.h documents. */
#pragma once

#include <keel/keel.h>

#define KEEL_TYPE_COUNT (KEEL_BOOL + 1)
#define KEEL_REDUCTION_COUNT (KEEL_XOR + 1)

/* out[i] = in[0][i] op in[1][i] op ... in[inputs - 1][i] for i < count, with inputs >= 1.
 * out may equal one of the inputs; no other overlap. Buffers need no alignment. */
typedef void keel_kernel(void *out, const void *const *in, int inputs, size_t count);

/* The fastest kernel that this processor runs, or NULL if the type has no such reduction.
 * Cheap enough to call for every operation. */
keel_kernel *keel_kernel_find(enum keel_type type, enum keel_reduction reduction);

/* Converts count elements, after dividing each by `divisor` if it ends an average. out may equal in where
 * the elements keep their size. */
typedef void keel_conversion(void *out, const void *in, size_t count, int divisor);

/* A reduction taken apart, for when subtrees are reduced in different places: widen the inputs, combine
 * them subtree by subtree, and finish once. That gives the bits of the one kernel over all inputs. */
struct keel_stages {
    size_t widening;                 /* how many times larger an element of a partial result is */
    keel_conversion *widen, *finish; /* NULL where there is nothing to do */
    keel_kernel *combine;
};

/* For a type and reduction that have a kernel. */
struct keel_stages keel_stages_find(enum keel_type type, enum keel_reduction reduction);

extern const struct keel_type_traits {
    const char *name;
    size_t size;
} keel_type_traits[KEEL_TYPE_COUNT];

/* These take valid values only. Names are lower case: "float32", "sum". */
static inline size_t keel_type_size(enum keel_type type)
{
    return keel_type_traits[type].size;
}

const char *keel_type_name(enum keel_type type);
const char *keel_reduction_name(enum keel_reduction reduction);
