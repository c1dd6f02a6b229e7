/* What agents send each other, and what ranks send them. The input's first letter tells which:
 * 'c' for cluster.c, 'f' for fences.c, and any other for messages.c. */
#include "control.h"

bool fuzz(struct input *input)
{
    char kind = *input->parts->text;
    return kind == 'c' ? fuzz_cluster(input) : kind == 'f' ? fuzz_fences(input) : fuzz_messages(input);
}
