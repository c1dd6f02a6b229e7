/* Hyperscan looks at every byte, and with over a thousand English texts it manages a quarter of ripgrep's
 * speed. But wherever an anchor of n + 3 bytes lies, n of them start at a multiple of 4. So a sieve looks at
 * every fourth place only, for any of four overlapping grams of each anchor. A gram's first four bytes choose
 * a word of the sieve, and the rest a few bits in it. Hyperscan takes the few anchors that are too short for
 * this, and with few it is fast. */
#include "diagnose/search.h"

#include <stdlib.h>
#include <strings.h>
#ifdef __x86_64__
#include <immintrin.h>
#endif

#include "base/util.h"
#include "diagnose/libraries.h"

enum {
    STRIDE = 4,
    LONG_GRAM = 8,
    SHORT_GRAM = 5,
    SHORTEST_GRAM = 4,
    INDEX_BITS = 14,
    WORDS = 1 << INDEX_BITS
};
enum { TALLIES = 1 << 17 };
#define FOLD_CASE UINT64_C(0x2020202020202020)
#define SHORT_BITS UINT32_C(0x10421) /* what a gram of five sets, shifted by its last byte */
#define SPREAD UINT32_C(0x9e3779b1)

/* An anchor that has `gram`, in the bytes of `mask`, at `offset`. */
struct entry {
    uint64_t gram, mask;
    uint32_t pattern, offset;
    uint32_t word; /* of the sieve */
};

struct keel_search {
    uint32_t sieve[WORDS], first_entry[WORDS + 1];
    const struct keel_patterns *patterns;
    KEEL_LIST(struct entry) entries; /* by word */
    uint32_t *twin; /* for each pattern, another with its anchor, or 0; only the first is searched for */
    hs_database_t *short_anchors;
};

struct hit {
    uint32_t pattern, place;
};

struct keel_searcher {
    const struct keel_search *search;
    hs_scratch_t *scratch;
    /* About the search under way. */
    struct keel_span text;
    keel_on_hit *on_hit;
    void *context;
    KEEL_LIST(struct hit) short_hits;
    size_t short_hits_told;
};

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "a gram is the low bytes of a word");

static inline uint64_t load_folded(const char *at, size_t length)
{
    uint64_t bytes = 0;
    memcpy(&bytes, at, length);
    return bytes | FOLD_CASE;
}

static inline uint32_t index_of(uint64_t bytes)
{
    return (uint32_t)bytes * SPREAD >> (32 - INDEX_BITS);
}

static inline uint32_t long_bits(uint64_t bytes)
{
    uint32_t hash = (uint32_t)(bytes >> 32) * SPREAD;
    return UINT32_C(1) << (hash >> 27) | UINT32_C(1) << (hash >> 22 & 31);
}

static inline uint32_t short_bits(uint64_t bytes)
{
    return SHORT_BITS << (bytes >> 32 & 15);
}

static size_t tally_index(uint64_t bytes, size_t length)
{
    return keel_mix(length, bytes << 8 * (LONG_GRAM - length)) % TALLIES;
}

/* How often each gram, by its hash, stands in the sample; and how often each word of the sieve is asked. */
static uint16_t *tally_grams(struct keel_span sample)
{
    uint16_t *tallies = keel_allocate(TALLIES + WORDS, sizeof *tallies);
    for (size_t at = 0; at + LONG_GRAM <= KEEL_LESSER(sample.length, UINT16_MAX / 2); at++) {
        tallies[tally_index(load_folded(sample.at + at, LONG_GRAM), LONG_GRAM)]++;
        tallies[tally_index(load_folded(sample.at + at, LONG_GRAM), SHORT_GRAM)]++;
        tallies[TALLIES + index_of(load_folded(sample.at + at, LONG_GRAM))]++;
    }
    return tallies;
}

static size_t gram_length(struct keel_span anchor, size_t offset)
{
    size_t room = anchor.length - offset;
    return room >= LONG_GRAM ? LONG_GRAM : room >= SHORT_GRAM ? SHORT_GRAM : SHORTEST_GRAM;
}

/* The part of an anchor that is rarest in the sample and, after that, among the other anchors. */
static size_t choose_window(const struct keel_search *search, const uint16_t *tallies,
                            struct keel_span anchor)
{
    size_t best = 0, width = KEEL_LESSER(anchor.length, LONG_GRAM + STRIDE - 1);
    int lowest = INT32_MAX;
    for (size_t start = 0; start + width <= anchor.length; start++) {
        int cost = 0;
        for (size_t i = start; i < start + STRIDE; i++) {
            size_t length = gram_length(anchor, i);
            uint64_t gram = load_folded(anchor.at + i, length);
            cost += 8 * tallies[tally_index(gram, length)] + tallies[TALLIES + index_of(gram)] +
                    __builtin_popcount(search->sieve[index_of(gram)]);
        }
        if (cost <= lowest) {
            lowest = cost;
            best = start;
        }
    }
    return best;
}

static void add_to_sieve(struct keel_search *search, const uint16_t *tallies, uint32_t pattern)
{
    struct keel_span anchor = search->patterns->at[pattern].anchor;
    for (size_t offset = choose_window(search, tallies, anchor), end = offset + STRIDE; offset < end;
         offset++) {
        size_t length = gram_length(anchor, offset);
        uint64_t mask = UINT64_MAX >> 8 * (LONG_GRAM - length);
        uint64_t gram = load_folded(anchor.at + offset, length) & mask;
        uint32_t index = index_of(gram);
        search->sieve[index] |= length == LONG_GRAM    ? long_bits(gram)
                                : length == SHORT_GRAM ? short_bits(gram)
                                                       : UINT32_MAX;
        KEEL_PUSH(search->entries, (struct entry){gram, mask, pattern, (uint32_t)offset, index});
    }
}

static void sort_entries(struct keel_search *search)
{
    struct entry *sorted = keel_allocate(search->entries.count, sizeof *sorted);
    KEEL_EACH (entry, search->entries)
        search->first_entry[entry->word]++;
    for (size_t word = 1; word <= WORDS; word++)
        search->first_entry[word] += search->first_entry[word - 1];
    KEEL_EACH (entry, search->entries)
        sorted[--search->first_entry[entry->word]] = *entry;
    free(search->entries.at);
    search->entries.at = sorted;
}

/* Choices in a pattern make many with one anchor. Returns whether an earlier pattern stands for this one. */
static bool join_twin(struct keel_search *search, struct keel_map *firsts, uint32_t id)
{
    const struct keel_pattern *pattern = &search->patterns->at[id];
    int32_t *first = keel_map_at(
        firsts, keel_mix(keel_hash(pattern->anchor.at, pattern->anchor.length), pattern->caseless));
    if (*first == KEEL_NONE) {
        *first = (int32_t)id;
        return false;
    }
    search->twin[id] = search->twin[*first];
    search->twin[*first] = id;
    return true;
}

int keel_search_create(const struct keel_patterns *patterns, struct keel_span sample,
                       struct keel_search **search_out, struct keel_error *err)
{
    struct keel_search *search = keel_allocate(1, sizeof *search);
    const char **texts = keel_allocate(patterns->count, sizeof *texts);
    size_t *lengths = keel_allocate(patterns->count, sizeof *lengths);
    unsigned *flags = keel_allocate(2 * patterns->count, sizeof *flags), *ids = flags + patterns->count,
             count = 0;
    uint16_t *tallies = tally_grams(sample);
    hs_compile_error_t *why = NULL;
    int rc = KEEL_OK;
    struct keel_map firsts = {0};
    search->patterns = patterns;
    search->twin = keel_allocate(patterns->count, sizeof *search->twin);
    for (uint32_t i = 0; i < patterns->count; i++) {
        struct keel_span anchor = patterns->at[i].anchor;
        if (join_twin(search, &firsts, i))
            continue;
        if (anchor.length >= SHORTEST_GRAM + STRIDE - 1) {
            add_to_sieve(search, tallies, i);
            continue;
        }
        texts[count] = anchor.at;
        lengths[count] = anchor.length;
        flags[count] = patterns->at[i].caseless ? HS_FLAG_CASELESS : 0;
        ids[count++] = i;
    }
    sort_entries(search);
    if (keel_libraries.hs_compile_lit_multi(texts, flags, ids, lengths, count, HS_MODE_BLOCK, NULL,
                                            &search->short_anchors, &why)) {
        rc = keel_fail(err, KEEL_EINVAL, "cannot compile the rules: %s", why ? why->message : "no memory");
        keel_search_destroy(search);
    } else {
        *search_out = search;
    }
    keel_libraries.hs_free_compile_error(why);
    keel_map_free(&firsts);
    free(tallies);
    free(texts);
    free(lengths);
    free(flags);
    return rc;
}

void keel_search_destroy(struct keel_search *search)
{
    if (!search)
        return;
    keel_libraries.hs_free_database(search->short_anchors);
    free(search->entries.at);
    free(search->twin);
    free(search);
}

struct keel_searcher *keel_searcher_create(const struct keel_search *search)
{
    struct keel_searcher *searcher = keel_allocate(1, sizeof *searcher);
    searcher->search = search;
    keel_libraries.hs_alloc_scratch(search->short_anchors,
                                    &searcher->scratch); /* without it, every search fails */
    return searcher;
}

void keel_searcher_destroy(struct keel_searcher *searcher)
{
    keel_libraries.hs_free_scratch(searcher->scratch);
    free(searcher->short_hits.at);
    free(searcher);
}

static int on_short_hit(unsigned id, unsigned long long from, unsigned long long to, unsigned flags,
                        void *context)
{
    struct keel_searcher *searcher = context;
    (void)from, (void)flags;
    KEEL_PUSH(searcher->short_hits, (struct hit){id, (uint32_t)to - 1});
    return 0;
}

static void tell_hit(const struct keel_searcher *searcher, uint32_t pattern, size_t place)
{
    do
        searcher->on_hit(searcher->context, pattern, searcher->text.at + place);
    while ((pattern = searcher->search->twin[pattern]));
}

static void tell_short_hits(struct keel_searcher *searcher, size_t before)
{
    for (; searcher->short_hits_told < searcher->short_hits.count; searcher->short_hits_told++) {
        struct hit hit = searcher->short_hits.at[searcher->short_hits_told];
        if (hit.place >= before)
            return;
        tell_hit(searcher, hit.pattern, hit.place);
    }
}

static void check_place(struct keel_searcher *searcher, uint64_t bytes, size_t place)
{
    const struct keel_search *search = searcher->search;
    const uint32_t *range = &search->first_entry[index_of(bytes)];
    for (const struct entry *entry = search->entries.at + range[0], *end = search->entries.at + range[1];
         entry < end; entry++) {
        if ((bytes & entry->mask) != entry->gram || place < entry->offset)
            continue;
        const struct keel_pattern *pattern = &search->patterns->at[entry->pattern];
        struct keel_span anchor = pattern->anchor;
        const char *start = searcher->text.at + place - entry->offset;
        if (place - entry->offset + anchor.length > searcher->text.length ||
            ((start[0] ^ anchor.at[0]) | (start[anchor.length - 1] ^ anchor.at[anchor.length - 1])) & ~0x20 ||
            (pattern->caseless ? strncasecmp(start, anchor.at, anchor.length)
                               : memcmp(start, anchor.at, anchor.length)) != 0)
            continue;
        tell_short_hits(searcher, place);
        tell_hit(searcher, entry->pattern, place);
    }
}

static inline void sift(struct keel_searcher *searcher, uint64_t bytes, size_t place)
{
    uint32_t clear = ~searcher->search->sieve[index_of(bytes)];
    if (__builtin_expect(!(clear & long_bits(bytes)) || !(clear & short_bits(bytes)), false))
        check_place(searcher, bytes, place);
}

#ifdef __x86_64__
enum { LANES = 8, BATCH = 64 };
typedef uint32_t lanes __attribute__((vector_size(4 * LANES), aligned(1), may_alias));

/* A bit for each of BATCH places that passes, given the index of its word. */
__attribute__((target("avx2"))) static inline uint64_t sift_batch(const uint32_t *sieve,
                                                                  const uint32_t *index, const char *at)
{
    const lanes one = {1, 1, 1, 1, 1, 1, 1, 1};
    uint64_t passed = 0;
#pragma GCC unroll 8
    for (size_t i = 0; i < BATCH; i += LANES, index += LANES) {
        /* On AMD's processors, plain loads beat a gather. */
        lanes set = {sieve[index[0]], sieve[index[1]], sieve[index[2]], sieve[index[3]],
                     sieve[index[4]], sieve[index[5]], sieve[index[6]], sieve[index[7]]};
        lanes high = *(const lanes *)(at + STRIDE * (i + 1));
        lanes hash = (high | (uint32_t)FOLD_CASE) * SPREAD;
        lanes as_long = ~set & (one << (hash >> 27) | one << (hash >> 22 & 31));
        lanes as_short = ~set & SHORT_BITS * one << (high & 15);
        passed |= (uint64_t)_mm256_movemask_ps((__m256)((as_long == 0) | (as_short == 0))) << i;
    }
    return passed;
}

/* The same as sift, for whole batches. Returns how far it came. */
__attribute__((target("avx2"))) static size_t sift_wide(struct keel_searcher *searcher)
{
    const struct keel_span text = searcher->text;
    size_t place = 0;
    for (; place + STRIDE * BATCH + LONG_GRAM <= text.length; place += STRIDE * BATCH) {
        uint32_t index[BATCH];
        for (size_t i = 0; i < BATCH; i += LANES) {
            lanes low = *(const lanes *)(text.at + place + STRIDE * i);
            *(lanes *)(index + i) = (low | (uint32_t)FOLD_CASE) * SPREAD >> (32 - INDEX_BITS);
        }
        for (uint64_t passed = sift_batch(searcher->search->sieve, index, text.at + place); passed;
             passed &= passed - 1) {
            size_t at = place + STRIDE * (size_t)__builtin_ctzll(passed);
            check_place(searcher, load_folded(text.at + at, LONG_GRAM), at);
        }
    }
    return place;
}
#endif

bool keel_search(struct keel_searcher *searcher, struct keel_span text, keel_on_hit *on_hit, void *context)
{
    const struct keel_search *search = searcher->search;
    size_t place = 0;
    searcher->text = text;
    searcher->on_hit = on_hit;
    searcher->context = context;
    searcher->short_hits.count = searcher->short_hits_told = 0;
    hs_error_t rc = keel_libraries.hs_scan(search->short_anchors, text.at, (unsigned)text.length, 0,
                                           searcher->scratch, on_short_hit, searcher);
#ifdef __x86_64__
    if (__builtin_cpu_supports("avx2"))
        place = sift_wide(searcher);
#endif
    for (; place + LONG_GRAM <= text.length; place += STRIDE)
        sift(searcher, load_folded(text.at + place, LONG_GRAM), place);
    sift(searcher, load_folded(text.at + place, text.length - place), place);
    tell_short_hits(searcher, text.length);
    return rc == HS_SUCCESS;
}
