/* Large collectives follow the tree that orders sums.
 *
 * A round's data is cut into stripes, numbered like ranks. Every subtree has one holder for each stripe,
 * found by walking down from its top by the bits of the stripe's number. So a stripe's holder in a subtree is
 * its holder in one of the two halves as well, and one message joins the halves. Stripes lie in the order of
 * their reversed numbers, which makes all that passes between two ranks adjacent.
 *
 * Folding moves sums up to the holders of the whole tree; spreading moves results back down. */
#include "coll/schedule.h"

#include <stdlib.h>

#include "base/util.h"

/* Messages this large are not copied on their way in, and still a few of them stay in the caches. */
#define STRIPE (512 * KEEL_KIB) /* of an all-reduce */
#define PIECE (256 * KEEL_KIB)
#define LARGEST_ROUND (2 * KEEL_MIB)
#define SMALLEST_PIECE ((size_t)256)
#define PARTNERS_IN_A_ROUND 8 /* of an all-to-all */

struct planner {
    struct keel_schedule *schedule;
    const struct keel_shape *shape;
    size_t round;
    int levels;
    size_t *edges; /* where the stripe at each position begins, then the end */
};

static struct keel_place past(struct keel_place place, size_t bytes)
{
    return (struct keel_place){place.buffer, place.offset + bytes};
}

static struct keel_place borrow(struct planner *planner, size_t size)
{
    struct keel_place place = {KEEL_SCRATCH, planner->schedule->scratch};
    planner->schedule->scratch += keel_round_up(size, KEEL_CACHE_LINE);
    return place;
}

static void add(struct planner *planner, struct keel_step step)
{
    struct keel_schedule *schedule = planner->schedule;
    if (step.size == 0)
        return;
    if (schedule->count == schedule->room) {
        size_t room = KEEL_GREATER(2 * schedule->room, 8);
        struct keel_step *steps = realloc(schedule->steps, room * sizeof *steps);
        if (!steps) {
            schedule->failed = true;
            return;
        }
        schedule->steps = steps;
        schedule->room = room;
    }
    schedule->steps[schedule->count++] = step;
}

static void transfer(struct planner *planner, enum keel_step_kind kind, int peer, struct keel_place place,
                     size_t size)
{
    add(planner, (struct keel_step){.kind = kind, .peer = peer, .size = size, .to = place, .from = place});
}

static void convert(struct planner *planner, enum keel_step_kind kind, struct keel_place to,
                    struct keel_place from, size_t size)
{
    add(planner, (struct keel_step){.kind = kind, .size = size, .to = to, .from = from});
}

/* ---- Pieces: what a round takes of each part ---- */

static bool has_one_part(const struct keel_shape *shape)
{
    return shape->kind == KEEL_CALL_ALLREDUCE || shape->kind == KEEL_CALL_REDUCE ||
           shape->kind == KEEL_CALL_BROADCAST;
}

static bool is_all_to_all(const struct keel_shape *shape)
{
    return shape->kind == KEEL_CALL_ALLTOALL || shape->kind == KEEL_CALL_ALLTOALLV;
}

static size_t piece_size(const struct keel_shape *shape)
{
    size_t stripes = (size_t)1 << keel_tree_levels(shape->size);
    if (shape->kind == KEEL_CALL_ALLREDUCE)
        return KEEL_LESSER(stripes * STRIPE, LARGEST_ROUND);
    if (has_one_part(shape) || is_all_to_all(shape))
        return PIECE;
    return KEEL_GREATER(KEEL_LESSER(PIECE, LARGEST_ROUND / stripes), SMALLEST_PIECE);
}

static size_t rounds_per_piece(const struct keel_shape *shape)
{
    return is_all_to_all(shape) ? keel_divide_up((size_t)shape->size, PARTNERS_IN_A_ROUND) : 1;
}

static struct keel_extent piece_of(const struct planner *planner, const size_t *offsets, int rank)
{
    const struct keel_shape *shape = planner->shape;
    struct keel_extent part = keel_part_of(offsets, shape->bytes, rank);
    size_t piece = piece_size(shape);
    size_t skipped = KEEL_LESSER(planner->round / rounds_per_piece(shape) * piece, part.size);
    return (struct keel_extent){part.offset + skipped, KEEL_LESSER(piece, part.size - skipped)};
}

/* Of a buffer that holds just this member's part. */
static struct keel_extent own_piece(const struct planner *planner)
{
    return piece_of(planner, NULL, 0);
}

size_t keel_schedule_rounds(const struct keel_shape *shape)
{
    size_t largest = shape->bytes;
    for (int rank = 0; shape->in_offsets && rank < shape->size; rank++) {
        largest = KEEL_GREATER(largest, keel_part_of(shape->in_offsets, 0, rank).size);
        largest = KEEL_GREATER(largest, keel_part_of(shape->out_offsets, 0, rank).size);
    }
    return keel_divide_up(largest, piece_size(shape)) * rounds_per_piece(shape);
}

/* ---- The tree ---- */

static int subtree_of(int rank, int level)
{
    return rank >> level << level;
}

/* The first rank of the subtree that this member's meets at a level, or -1. */
static int sibling_of(const struct keel_shape *shape, int level)
{
    int first = subtree_of(shape->rank, level) ^ 1 << level;
    return first < shape->size ? first : -1;
}

static int holder_of(const struct keel_shape *shape, int first, int level, int stripe)
{
    while (level-- > 0)
        if (stripe >> level & 1 && first + (1 << level) < shape->size)
            first += 1 << level;
    return first;
}

/* A member holds the stripes whose low `level` bits are its rank's, but for those of levels at which it had
 * no sibling. Begin with -1; this gives each pattern of low bits, and then -1 again. */
static int next_held(const struct keel_shape *shape, int level, int last)
{
    int own = shape->rank - subtree_of(shape->rank, level), either = 0;
    if (last < 0)
        return own;
    for (int below = 0; below < level; below++)
        either |= (sibling_of(shape, below) < 0) << below;
    int choice = ((last & either) - either) & either;
    return choice ? own | choice : -1;
}

static int reversed(int number, int bits)
{
    int result = 0;
    for (int bit = 0; bit < bits; bit++)
        result = result << 1 | (number >> bit & 1);
    return result;
}

/* All the stripes whose numbers end in these low `bits` bits. */
static struct keel_extent stripes_of(const struct planner *planner, int low, int bits)
{
    const size_t *edge = planner->edges + reversed(low, planner->levels);
    return (struct keel_extent){*edge, edge[1 << (planner->levels - bits)] - *edge};
}

/* What this member and one of the sibling's share out between them. */
struct swap {
    int peer;
    struct keel_extent kept, given;
};

static struct swap swap_of(const struct planner *planner, int level, int held)
{
    const struct keel_shape *shape = planner->shape;
    int kept = held | (shape->rank & 1 << level);
    return (struct swap){holder_of(shape, sibling_of(shape, level), level, held),
                         stripes_of(planner, kept, level + 1),
                         stripes_of(planner, kept ^ 1 << level, level + 1)};
}

static bool is_leaf(const struct keel_shape *shape, int first, int level)
{
    return level == 0 || first == shape->size - 1;
}

/* A leaf's sum is its input, which travels before it is widened. */
static void join(struct planner *planner, int level, struct swap swap, struct keel_place input,
                 struct keel_place sums)
{
    const struct keel_shape *shape = planner->shape;
    size_t size = swap.kept.size, wide = size * shape->widening;
    struct keel_place to = past(sums, swap.kept.offset * shape->widening), own = to,
                      other = borrow(planner, wide);
    bool narrow = shape->widening > 1 && is_leaf(shape, sibling_of(shape, level), level);
    struct keel_place landing = narrow ? borrow(planner, size) : other;
    if (is_leaf(shape, subtree_of(shape->rank, level), level)) {
        if (shape->widening > 1)
            convert(planner, KEEL_STEP_WIDEN, own, past(input, swap.kept.offset), size);
        else
            own = past(input, swap.kept.offset);
    }
    transfer(planner, KEEL_STEP_RECEIVE, swap.peer, landing, narrow ? size : wide);
    if (narrow)
        convert(planner, KEEL_STEP_WIDEN, other, landing, size);
    bool left = shape->rank < swap.peer;
    add(planner, (struct keel_step){.kind = KEEL_STEP_COMBINE,
                                    .size = size,
                                    .to = to,
                                    .from = left ? own : other,
                                    .right = left ? other : own});
}

static void fold(struct planner *planner, struct keel_place input, struct keel_place sums)
{
    const struct keel_shape *shape = planner->shape;
    for (int level = 0; level < planner->levels; level++) {
        if (sibling_of(shape, level) < 0)
            continue;
        bool leaf = is_leaf(shape, subtree_of(shape->rank, level), level);
        size_t scale = leaf ? 1 : shape->widening;
        for (int held = -1; (held = next_held(shape, level, held)) >= 0;) {
            struct swap swap = swap_of(planner, level, held);
            transfer(planner, KEEL_STEP_SEND, swap.peer, past(leaf ? input : sums, swap.given.offset * scale),
                     swap.given.size * scale);
        }
        for (int held = -1; (held = next_held(shape, level, held)) >= 0;)
            join(planner, level, swap_of(planner, level, held), input, sums);
    }
}

static void spread(struct planner *planner, struct keel_place data)
{
    const struct keel_shape *shape = planner->shape;
    for (int level = planner->levels - 1; level >= 0; level--) {
        for (int kind = KEEL_STEP_SEND; kind <= KEEL_STEP_RECEIVE && sibling_of(shape, level) >= 0; kind++) {
            for (int held = -1; (held = next_held(shape, level, held)) >= 0;) {
                struct swap swap = swap_of(planner, level, held);
                struct keel_extent span = kind == KEEL_STEP_SEND ? swap.kept : swap.given;
                transfer(planner, kind, swap.peer, past(data, span.offset), span.size);
            }
        }
    }
}

/* ---- The collectives ---- */

/* An all-reduce has equal stripes. Elsewhere a stripe is the piece of the member with its number. */
static size_t lay_out_stripes(struct planner *planner)
{
    const struct keel_shape *shape = planner->shape;
    int stripes = 1 << planner->levels;
    size_t whole = own_piece(planner).size, end = 0;
    size_t share = keel_round_up(keel_divide_up(whole, (size_t)stripes), KEEL_CACHE_LINE);
    for (int position = 0; position < stripes; position++) {
        int stripe = reversed(position, planner->levels);
        planner->edges[position] = end;
        if (shape->kind == KEEL_CALL_ALLREDUCE)
            end = KEEL_LESSER(end + share, whole);
        else if (has_one_part(shape))
            end += stripe == shape->root ? whole : 0;
        else if (stripe < shape->size)
            end += piece_of(planner, shape->in_offsets, stripe).size;
    }
    return planner->edges[stripes] = end;
}

static void plan_reduce(struct planner *planner, size_t size)
{
    const struct keel_shape *shape = planner->shape;
    struct keel_place in = {KEEL_IN, own_piece(planner).offset}, out = {KEEL_OUT, in.offset};
    bool has_output = shape->kind == KEEL_CALL_ALLREDUCE || shape->rank == shape->root;
    struct keel_place sums =
        has_output && shape->widening == 1 ? out : borrow(planner, size * shape->widening);
    fold(planner, in, sums);
    for (int held = -1; (held = next_held(shape, planner->levels, held)) >= 0;) {
        struct keel_extent span = stripes_of(planner, held, planner->levels);
        convert(planner, KEEL_STEP_FINISH, past(out, span.offset), past(sums, span.offset * shape->widening),
                span.size);
    }
    if (shape->kind == KEEL_CALL_ALLREDUCE)
        spread(planner, out);
}

/* Copy every member's piece between the caller's buffer and the stripes. */
static void copy_pieces(struct planner *planner, struct keel_place stripes, bool packing)
{
    for (int rank = 0; rank < planner->shape->size; rank++) {
        struct keel_extent piece = piece_of(planner, planner->shape->in_offsets, rank);
        struct keel_place stripe = past(stripes, stripes_of(planner, rank, planner->levels).offset);
        struct keel_place part = {packing ? KEEL_IN : KEEL_OUT, piece.offset};
        convert(planner, KEEL_STEP_COPY, packing ? stripe : part, packing ? part : stripe, piece.size);
    }
}

/* A gather or scatter: the root's holder in each subtree passes on the pieces of all its members. */
static void relay(struct planner *planner, struct keel_place stripes, bool gathering)
{
    const struct keel_shape *shape = planner->shape;
    for (int turn = 0; turn < planner->levels; turn++) {
        int level = gathering ? turn : planner->levels - 1 - turn;
        int own = subtree_of(shape->rank, level), sibling = sibling_of(shape, level);
        if (sibling < 0 || holder_of(shape, own, level, shape->root) != shape->rank)
            continue;
        bool nearer_root = !((shape->root ^ shape->rank) >> level & 1);
        int first = nearer_root ? sibling : own, end = KEEL_LESSER(first + (1 << level), shape->size);
        size_t piece = own_piece(planner).size;
        transfer(planner, nearer_root == gathering ? KEEL_STEP_RECEIVE : KEEL_STEP_SEND,
                 holder_of(shape, sibling, level, shape->root), past(stripes, (size_t)first * piece),
                 (size_t)(end - first) * piece);
    }
}

/* Here pieces lie in rank order, as a subtree's must be adjacent. */
static void plan_rooted(struct planner *planner)
{
    const struct keel_shape *shape = planner->shape;
    struct keel_extent own = own_piece(planner);
    struct keel_place pieces = borrow(planner, own.size * (size_t)shape->size);
    struct keel_place mine = past(pieces, own.size * (size_t)shape->rank);
    bool gathering = shape->kind == KEEL_CALL_GATHER;
    if (gathering) {
        convert(planner, KEEL_STEP_COPY, mine, (struct keel_place){KEEL_IN, own.offset}, own.size);
        relay(planner, pieces, true);
    }
    for (int rank = 0; shape->rank == shape->root && rank < shape->size; rank++) {
        struct keel_place piece = past(pieces, own.size * (size_t)rank);
        struct keel_place part = {gathering ? KEEL_OUT : KEEL_IN, piece_of(planner, NULL, rank).offset};
        convert(planner, KEEL_STEP_COPY, gathering ? part : piece, gathering ? piece : part, own.size);
    }
    if (!gathering) {
        relay(planner, pieces, false);
        convert(planner, KEEL_STEP_COPY, (struct keel_place){KEEL_OUT, own.offset}, mine, own.size);
    }
}

/* Two members meet in the turn that is the sum of their ranks. In place, what comes waits for what goes. */
static void plan_all_to_all(struct planner *planner)
{
    const struct keel_shape *shape = planner->shape;
    int first = (int)(planner->round % rounds_per_piece(shape)) * PARTNERS_IN_A_ROUND;
    for (int kind = KEEL_STEP_SEND; kind <= KEEL_STEP_RECEIVE; kind++) {
        for (int turn = first; turn < KEEL_LESSER(first + PARTNERS_IN_A_ROUND, shape->size); turn++) {
            int peer = (turn - shape->rank + shape->size) % shape->size;
            struct keel_extent out = piece_of(planner, shape->out_offsets, peer),
                               in = piece_of(planner, shape->in_offsets, peer);
            struct keel_place to = {KEEL_OUT, out.offset}, from = {KEEL_IN, in.offset};
            if (peer == shape->rank) {
                convert(planner, KEEL_STEP_COPY, to, from, kind == KEEL_STEP_RECEIVE ? out.size : 0);
            } else if (kind == KEEL_STEP_SEND) {
                transfer(planner, kind, peer, from, in.size);
            } else if (!shape->in_place) {
                transfer(planner, kind, peer, to, out.size);
            } else {
                struct keel_place landing = borrow(planner, out.size);
                transfer(planner, kind, peer, landing, out.size);
                transfer(planner, KEEL_STEP_DRAIN, peer, landing, out.size);
                convert(planner, KEEL_STEP_COPY, to, landing, out.size);
            }
        }
    }
}

static void plan_striped(struct planner *planner)
{
    const struct keel_shape *shape = planner->shape;
    size_t size = lay_out_stripes(planner);
    struct keel_extent own = own_piece(planner), stripe = stripes_of(planner, shape->rank, planner->levels);
    if (shape->kind == KEEL_CALL_BROADCAST) {
        spread(planner, (struct keel_place){KEEL_OUT, own.offset});
    } else if (has_one_part(shape)) {
        plan_reduce(planner, size);
    } else if (keel_call_traits[shape->kind].reduces) {
        struct keel_place input = borrow(planner, size);
        struct keel_place sums = shape->widening > 1 ? borrow(planner, size * shape->widening) : input;
        copy_pieces(planner, input, true);
        fold(planner, input, sums);
        convert(planner, KEEL_STEP_FINISH, (struct keel_place){KEEL_OUT, own.offset},
                past(sums, stripe.offset * shape->widening), own.size);
    } else {
        struct keel_place stripes = borrow(planner, size);
        convert(planner, KEEL_STEP_COPY, past(stripes, stripe.offset),
                (struct keel_place){KEEL_IN, own.offset}, own.size);
        spread(planner, stripes);
        copy_pieces(planner, stripes, false);
    }
}

bool keel_schedule_round(struct keel_schedule *schedule, const struct keel_shape *shape, size_t round)
{
    struct planner planner = {schedule, shape, round, keel_tree_levels(shape->size), NULL};
    *schedule = (struct keel_schedule){.steps = schedule->steps, .room = schedule->room};
    if (is_all_to_all(shape))
        plan_all_to_all(&planner);
    else if (shape->kind == KEEL_CALL_GATHER || shape->kind == KEEL_CALL_SCATTER)
        plan_rooted(&planner);
    else if ((planner.edges = malloc((((size_t)1 << planner.levels) + 1) * sizeof *planner.edges)))
        plan_striped(&planner);
    else
        schedule->failed = true;
    free(planner.edges);
    return !schedule->failed;
}
