/* The status on one screen. In a job too large for a row each, ranks that agree share one. Those in trouble
 * come first, then the fewest. */
#include "status/status.h"

#include <stdlib.h>
#include <string.h>

#include "base/clock.h"
#include "base/text.h"

enum { MOST_ROWS = 16, COMMONEST_ROWS = 3, RANKS_WIDTH = 24, LIST_WIDTH = 40, LINE_SIZE = 512 };

/* Rising numbers, as "0-3,7". What does not fit `width` becomes "...". */
struct ranges {
    char text[LIST_WIDTH + 32];
    size_t width, last_at; /* where the last range begins in the text */
    long long first, last, count;
    bool full;
};

struct row {
    const json_t *example;
    struct ranges ranks;
    int urgency;
    long long first_rank, node, awaited; /* the last two are -1 if its ranks differ in them */
    double still_seconds;                /* the least */
};

static void add_to(struct ranges *ranges, long long first, long long last)
{
    bool goes_on = ranges->count && first == ranges->last + 1;
    size_t at = goes_on ? ranges->last_at : strlen(ranges->text);
    char range[48] = "";
    ranges->count += last - first + 1;
    if (ranges->full)
        return;
    ranges->first = goes_on ? ranges->first : first;
    keel_append(range, sizeof range, "%s%lld", at ? "," : "", ranges->first);
    if (last > ranges->first)
        keel_append(range, sizeof range, "-%lld", last);
    ranges->full = at + strlen(range) + strlen(",...") > ranges->width;
    ranges->text[at] = '\0';
    keel_append(ranges->text, sizeof ranges->text, "%s", ranges->full ? ",..." : range);
    ranges->last_at = at;
    ranges->last = last;
}

static int urgency_of(const json_t *rank)
{
    int place = 0;
    while (place < KEEL_ALARMING_HEALTHS &&
           strcmp(keel_health_names[place], keel_text_at(rank, "health")) != 0)
        place++;
    return KEEL_ALARMING_HEALTHS - place;
}

static void join(struct row *row, const json_t *rank)
{
    long long number = keel_status_number(rank, "rank");
    long long node = keel_status_number(rank, "node"), awaited = keel_status_number(rank, "awaited");
    double still_seconds = json_number_value(json_object_get(rank, "still_seconds"));
    if (!row->example)
        *row = (struct row){rank,    {.width = RANKS_WIDTH}, urgency_of(rank), number, node,
                            awaited, still_seconds};
    row->node = row->node == node ? node : -1;
    row->awaited = row->awaited == awaited ? awaited : -1;
    row->still_seconds = KEEL_LESSER(row->still_seconds, still_seconds);
    add_to(&row->ranks, number, number);
}

static int by_interest(const void *left, const void *right)
{
    const struct row *a = left, *b = right;
    if (a->urgency != b->urgency)
        return b->urgency - a->urgency;
    if (a->ranks.count != b->ranks.count)
        return a->ranks.count < b->ranks.count ? -1 : 1;
    return a->first_rank < b->first_rank ? -1 : 1;
}

/* `rows` is zeroed, and has room for all ranks. Returns how many are used. */
static size_t group(const json_t *ranks, struct row *rows)
{
    json_t *places = json_object();
    size_t count = 0;
    for (size_t i = 0; i < json_array_size(ranks); i++) {
        const json_t *rank = json_array_get(ranks, i);
        char key[LINE_SIZE];
        snprintf(key, sizeof key, "%s %lld %s %s %s %s", keel_text_at(rank, "health"),
                 keel_status_number(rank, "step"), keel_text_at(rank, "operation"),
                 keel_text_at(rank, "waits_for"), keel_text_at(rank, "suspect"),
                 keel_text_at(rank, "section"));
        long long place = json_array_size(ranks) > MOST_ROWS ? keel_status_number(places, key) : -1;
        if (place < 0)
            json_object_set_new_nocheck(places, key, json_integer(place = (long long)count++));
        join(&rows[place], rank);
    }
    json_decref(places);
    qsort(rows, count, sizeof *rows, by_interest);
    return count;
}

static const char *comma(const char *text)
{
    return *text ? ", " : "";
}

static void describe(const struct row *row, char *text, size_t size)
{
    const json_t *rank = row->example, *cost = json_object_get(rank, "cost");
    const char *waits_for = keel_text_at(rank, "waits_for");
    keel_append(text, size, "%s", keel_text_at(rank, "suspect"));
    if (cost)
        keel_append(text, size, ", costs %.0f%% of the time", 100 * json_number_value(cost));
    if (json_object_get(rank, "operation"))
        keel_append(text, size, "%s%s", comma(text), keel_text_at(rank, "operation"));
    if (row->awaited >= 0)
        keel_append(text, size, "%sfor rank %lld", comma(text), row->awaited);
    else if (strcmp(waits_for, "rank") == 0)
        keel_append(text, size, "%sfor various ranks", comma(text));
    else if (*waits_for)
        keel_append(text, size, "%sfor the %s", comma(text), waits_for);
    if (json_object_get(rank, "section"))
        keel_append(text, size, "%s\"%s\"", comma(text), keel_text_at(rank, "section"));
}

/* Bytes count as columns, so the line is never too long. No character is cut in two. */
static void print_line(char *line, const char *style, FILE *out)
{
    size_t length = strlen(line);
    bool cut = length > KEEL_STATUS_WIDTH;
    for (length = cut ? KEEL_STATUS_WIDTH - strlen("...") : length; length && (line[length] & 0xc0) == 0x80;)
        length--;
    while (length && line[length - 1] == ' ')
        length--;
    fprintf(out, "%s%.*s%s%s\n", style, (int)length, line, cut ? "..." : "", *style ? "\033[0m" : "");
}

#define COLUMNS "%-*s %5s  %-12.12s %7s %7s  %-8s %8s  %s"

static void print_row(const json_t *status, const struct row *row, int ranks_width, bool colour, FILE *out)
{
    const json_t *node = json_array_get(json_object_get(status, "nodes"), (size_t)row->node);
    char line[LINE_SIZE], count[24], where[100] = "-", pid[24] = "-", step[24] = "-", still[32] = "-",
                                     doing[200] = "";
    snprintf(count, sizeof count, "%lld", row->ranks.count);
    if (node)
        snprintf(where, sizeof where, "%lld %s", row->node, keel_text_at(node, "host"));
    if (row->ranks.count == 1 && keel_status_number(row->example, "pid") >= 0)
        snprintf(pid, sizeof pid, "%lld", keel_status_number(row->example, "pid"));
    if (keel_status_number(row->example, "step") >= 0)
        snprintf(step, sizeof step, "%lld", keel_status_number(row->example, "step"));
    if (row->still_seconds >= 1)
        keel_format_duration(still, (int64_t)row->still_seconds * KEEL_SECOND);
    describe(row, doing, sizeof doing);
    snprintf(line, sizeof line, COLUMNS, ranks_width, row->ranks.text, count, where, pid, step,
             keel_text_at(row->example, "health"), still, doing);
    print_line(line, colour && row->urgency ? "\033[31m" : "", out);
}

static void print_rows(const json_t *status, const struct row *rows, size_t count, bool colour, FILE *out)
{
    size_t skip_from = count > MOST_ROWS ? MOST_ROWS - COMMONEST_ROWS - 1 : count, width = strlen("RANKS");
    size_t skip_to = count > MOST_ROWS ? count - COMMONEST_ROWS : count;
    long long skipped = 0;
    char line[LINE_SIZE];
    for (size_t i = 0; i < count; i++)
        width = KEEL_GREATER(width, strlen(rows[i].ranks.text));
    snprintf(line, sizeof line, COLUMNS, (int)width, "RANKS", "COUNT", "NODE", "PID", "STEP", "HEALTH",
             "STILL", "DOING");
    print_line(line, colour ? "\033[1m" : "", out);
    for (size_t i = 0; i < count; i++) {
        if (i < skip_from || i >= skip_to)
            print_row(status, &rows[i], (int)width, colour, out);
        else
            skipped += rows[i].ranks.count;
        if (skipped && i + 1 == skip_to)
            fprintf(out, "... %lld more ranks in %zu rows; --json has all\n", skipped, skip_to - skip_from);
    }
}

static void print_nodes(const json_t *nodes, FILE *out)
{
    for (size_t role = 0; role < KEEL_ROLES; role++) {
        struct ranges ranges = {.width = LIST_WIDTH};
        for (long long node = 0; node < (long long)json_array_size(nodes); node++)
            if (strcmp(keel_text_at(json_array_get(nodes, (size_t)node), "role"), keel_node_roles[role]) == 0)
                add_to(&ranges, node, node);
        if (ranges.count)
            fprintf(out, "%s nodes (%lld): %s\n", keel_node_roles[role], ranges.count, ranges.text);
    }
}

static void print_vacancies(const json_t *vacant, FILE *out)
{
    struct ranges ranges = {.width = LIST_WIDTH};
    for (size_t i = 0; i < json_array_size(vacant); i++)
        add_to(&ranges, keel_status_number(json_array_get(vacant, i), "first_rank"),
               keel_status_number(json_array_get(vacant, i), "last_rank"));
    if (ranges.count)
        fprintf(out, "ranks without a node (%lld): %s\n", ranges.count, ranges.text);
}

static void print_job(const json_t *status, FILE *out)
{
    const json_t *nodes = json_object_get(status, "nodes");
    long long controller = keel_status_number(status, "controller");
    long long recoveries = keel_status_number(status, "recent_recoveries");
    size_t world = json_array_size(json_object_get(status, "ranks"));
    fprintf(out, "job %s: %s", keel_text_at(status, "job"), keel_text_at(status, "state"));
    if (world)
        fprintf(out, ", %zu rank%s, epoch %lld, %lld recent recover%s", world, world == 1 ? "" : "s",
                keel_status_number(status, "epoch"), recoveries, recoveries == 1 ? "y" : "ies");
    fputc('\n', out);
    if (json_array_size(nodes) > 1) {
        fprintf(out, "controller: node %lld on %s\n", controller,
                keel_text_at(json_array_get(nodes, (size_t)controller), "host"));
        print_nodes(nodes, out);
        print_vacancies(json_object_get(status, "vacant"), out);
    }
}

void keel_status_print_table(const json_t *status, bool colour, FILE *out)
{
    const json_t *ranks = json_object_get(status, "ranks");
    print_job(status, out);
    if (!json_array_size(ranks))
        return;
    struct row *rows = calloc(json_array_size(ranks), sizeof *rows);
    fputs(rows ? "\n" : "out of memory\n", out);
    if (rows)
        print_rows(status, rows, group(ranks, rows), colour, out);
    free(rows);
}
