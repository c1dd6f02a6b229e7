/* Events by time, and at equal times in the order in which they were pushed: a binary heap. */
#include "sim.h"

struct entry {
    int64_t at;
    uint64_t order;
    struct event *event;
};

static bool is_before(const struct entry *a, const struct entry *b)
{
    return a->at != b->at ? a->at < b->at : a->order < b->order;
}

void queue_push(struct queue *queue, int64_t at, struct event *event)
{
    struct entry entry = {at, queue->pushed++, event};
    if (queue->count == queue->capacity) {
        queue->capacity = 2 * queue->capacity + 64;
        queue->heap = sim_grow(queue->heap, queue->count, queue->capacity, sizeof entry);
    }
    size_t hole = queue->count++;
    for (; hole && is_before(&entry, &queue->heap[(hole - 1) / 2]); hole = (hole - 1) / 2)
        queue->heap[hole] = queue->heap[(hole - 1) / 2];
    queue->heap[hole] = entry;
}

struct event *queue_pop(struct queue *queue, int64_t *at)
{
    if (!queue->count)
        return NULL;
    struct entry *heap = queue->heap, first = heap[0], last = heap[--queue->count];
    size_t hole = 0;
    for (size_t child = 1; child < queue->count; child = 2 * hole + 1) {
        child += child + 1 < queue->count && is_before(&heap[child + 1], &heap[child]);
        if (!is_before(&heap[child], &last))
            break;
        heap[hole] = heap[child];
        hole = child;
    }
    heap[hole] = last;
    *at = first.at;
    return first.event;
}
