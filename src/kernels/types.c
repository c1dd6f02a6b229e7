#include "kernels/kernels.h"

const struct keel_type_traits keel_type_traits[KEEL_TYPE_COUNT] = {
    [KEEL_FLOAT16] = {"float16", 2}, [KEEL_BFLOAT16] = {"bfloat16", 2}, [KEEL_FLOAT32] = {"float32", 4},
    [KEEL_FLOAT64] = {"float64", 8}, [KEEL_INT8] = {"int8", 1},         [KEEL_UINT8] = {"uint8", 1},
    [KEEL_INT16] = {"int16", 2},     [KEEL_UINT16] = {"uint16", 2},     [KEEL_INT32] = {"int32", 4},
    [KEEL_UINT32] = {"uint32", 4},   [KEEL_INT64] = {"int64", 8},       [KEEL_UINT64] = {"uint64", 8},
    [KEEL_BOOL] = {"bool", 1},
};

static const char *const reduction_names[KEEL_REDUCTION_COUNT] = {
    [KEEL_SUM] = "sum", [KEEL_AVERAGE] = "average", [KEEL_PRODUCT] = "product", [KEEL_MIN] = "min",
    [KEEL_MAX] = "max", [KEEL_AND] = "and",         [KEEL_OR] = "or",           [KEEL_XOR] = "xor",
};

const char *keel_type_name(enum keel_type type)
{
    return keel_type_traits[type].name;
}

const char *keel_reduction_name(enum keel_reduction reduction)
{
    return reduction_names[reduction];
}
