/* The page's timeline and wait graph, as SVG. */
#include <limits.h>
#include <math.h>
#include <stdbool.h>
#include <string.h>
#include <time.h>

#include "base/util.h"
#include "diagnose/view.h"

enum { WIDTH = 1020, LEFT = 210, RIGHT = 40, ROW = 22, TICKS = 4, MOST_LANES = 64 };
enum { GRAPH_WIDTH = 480, GRAPH_HEIGHT = 230, NODE = 13 };

/* Times where the lines have them, else the order of the lines. */
struct axis {
    const char *key;
    long long low, high;
};

void keel_print_escaped(const char *text, FILE *out)
{
    for (; *text; text++) {
        if (strchr("<>&\"'", *text))
            fprintf(out, "&#%d;", *text);
        else
            fputc(*text, out);
    }
}

static long long waited_ms(const json_t *mark)
{
    return strcmp(keel_text_at(mark, "kind"), "wait") == 0
               ? 1000 * KEEL_GREATER(keel_number_at(mark, "waited"), 0)
               : 0;
}

static struct axis measure(const json_t *lanes, const char *key)
{
    struct axis axis = {key, LLONG_MAX, 0};
    for (size_t i = 0; i < json_array_size(lanes); i++) {
        const json_t *marks = json_object_get(json_array_get(lanes, i), "marks");
        for (size_t m = 0; m < json_array_size(marks); m++) {
            const json_t *mark = json_array_get(marks, m);
            long long at = keel_number_at(mark, key), from = at - (*key == 't' ? waited_ms(mark) : 0);
            axis.low = at ? KEEL_LESSER(axis.low, from) : axis.low;
            axis.high = KEEL_GREATER(axis.high, at);
        }
    }
    return axis;
}

static double position(struct axis axis, long long value)
{
    double share =
        axis.high > axis.low && value ? (double)(value - axis.low) / (double)(axis.high - axis.low) : 0;
    return LEFT + share * (WIDTH - LEFT - RIGHT);
}

/* Ranks in order, after the lanes of hosts and of unnamed writers. */
static size_t order_lanes(const json_t *lanes, size_t *order)
{
    size_t count = KEEL_LESSER(json_array_size(lanes), MOST_LANES);
    for (size_t i = 0; i < count; i++) {
        size_t at = i;
        long long rank = keel_number_at(json_array_get(lanes, i), "rank");
        for (; at > 0 && keel_number_at(json_array_get(lanes, order[at - 1]), "rank") > rank; at--)
            order[at] = order[at - 1];
        order[at] = i;
    }
    return count;
}

static void draw_mark(const json_t *mark, struct axis axis, int y, FILE *out)
{
    const char *kind = keel_text_at(mark, "kind");
    long long at = keel_number_at(mark, axis.key);
    double x = position(axis, at), from = *axis.key == 't' && at ? position(axis, at - waited_ms(mark)) : x;
    if (from < x)
        fprintf(out, "<rect class=waited x=%.1f y=%d width=%.1f height=8 />", from, y - 4, x - from);
    fprintf(out, "<circle class=%s cx=%.1f cy=%d r=%d><title>", kind, x, y,
            strcmp(kind, "cause") == 0 ? 7 : 4);
    keel_print_escaped(keel_text_at(mark, "file"), out);
    fprintf(out, ":%lld\n", keel_number_at(mark, "line"));
    keel_print_escaped(keel_text_at(mark, "text"), out);
    fputs("</title></circle>\n", out);
}

static void draw_lane(const json_t *lane, struct axis axis, int y, FILE *out)
{
    const json_t *marks = json_object_get(lane, "marks");
    if (json_is_true(json_object_get(lane, "culprit")))
        fprintf(out, "<rect class=guilty x=0 y=%d width=%d height=%d rx=4 />", y - ROW / 2, WIDTH, ROW);
    fprintf(out, "<svg x=0 y=%d width=%d height=%d><text x=6 y=%d>", y - ROW / 2, LEFT - 12, ROW,
            ROW / 2 + 4);
    keel_print_escaped(keel_text_at(lane, "who"), out);
    fputs(" <tspan class=soft>", out);
    keel_print_escaped(keel_text_at(lane, "host"), out);
    fprintf(out, "</tspan></text></svg><path class=rail d=\"M%d %dH%d\"/>\n", LEFT, y, WIDTH - RIGHT);
    for (int pass = 0; pass < 2; pass++) /* causes on top */
        for (size_t m = 0; m < json_array_size(marks); m++)
            if ((strcmp(keel_text_at(json_array_get(marks, m), "kind"), "cause") == 0) == pass)
                draw_mark(json_array_get(marks, m), axis, y, out);
}

static void draw_scale(struct axis axis, int y, FILE *out)
{
    static const char *const legend[][2] = {{"last", "last ordinary line"},
                                            {"cause", "cause"},
                                            {"wait", "gave up waiting"},
                                            {"other", "other error"},
                                            {"end", "ended"}};
    for (int tick = 0; tick <= TICKS && *axis.key == 't'; tick++) {
        long long at = axis.low + (axis.high - axis.low) * tick / TICKS;
        time_t seconds = at / 1000;
        struct tm date;
        char label[32] = "";
        if (gmtime_r(&seconds, &date))
            strftime(label, sizeof label, tick == 0 ? "%b %d %H:%M:%S" : "%H:%M:%S", &date);
        fprintf(out, "<text class=soft x=%.1f y=%d text-anchor=middle>%s</text>", position(axis, at), y,
                label);
    }
    if (*axis.key != 't')
        fprintf(out,
                "<text class=soft x=%d y=%d>in the order of the lines, for lack of different times</text>",
                LEFT, y);
    for (int i = 0; i < (int)KEEL_COUNT_OF(legend); i++)
        fprintf(out, "<circle class=%s cx=%d cy=%d r=4 /><text class=soft x=%d y=%d>%s</text>\n",
                legend[i][0], LEFT + 150 * i, y + ROW - 4, LEFT + 150 * i + 10, y + ROW, legend[i][1]);
}

void keel_draw_timeline(const json_t *charts, FILE *out)
{
    const json_t *lanes = json_object_get(charts, "lanes");
    size_t order[MOST_LANES];
    int count = (int)order_lanes(lanes, order);
    struct axis axis = measure(lanes, "time");
    if (count == 0)
        return;
    if (axis.high <= axis.low)
        axis = measure(lanes, "order");
    fprintf(out, "<h2>Timeline</h2>\n<svg id=timeline viewBox=\"0 0 %d %d\">\n", WIDTH, ROW * (count + 2));
    for (int row = 0; row < count; row++)
        draw_lane(json_array_get(lanes, order[row]), axis, ROW * row + ROW / 2, out);
    draw_scale(axis, ROW * count + 14, out);
    fputs("</svg>\n", out);
    if (keel_number_at(charts, "hidden"))
        fprintf(out, "<p class=soft>%lld more are not shown.</p>\n", keel_number_at(charts, "hidden"));
}

struct point {
    double x, y;
    bool used;
};

/* A lone culprit stands in the middle, the others on a ring. */
static void place_nodes(const json_t *lanes, const json_t *edges, struct point *points)
{
    size_t order[MOST_LANES], count = order_lanes(lanes, order), used = 0, culprits = 0, placed = 0;
    for (size_t i = 0; i < json_array_size(edges); i++) {
        points[keel_number_at(json_array_get(edges, i), "from")].used = true;
        points[keel_number_at(json_array_get(edges, i), "to")].used = true;
    }
    for (size_t i = 0; i < count; i++) {
        used += points[i].used;
        culprits += points[i].used && json_is_true(json_object_get(json_array_get(lanes, i), "culprit"));
    }
    bool hub = culprits == 1 && used > 3;
    for (size_t i = 0; i < count; i++) {
        struct point *point = &points[order[i]];
        if (!point->used)
            continue;
        bool middle = hub && json_is_true(json_object_get(json_array_get(lanes, order[i]), "culprit"));
        double angle = M_PI + 2 * M_PI * (double)placed / (double)(used - hub), reach = middle ? 0 : 1;
        point->x = GRAPH_WIDTH / 2.0 + reach * (GRAPH_WIDTH / 2.0 - 4 * NODE) * cos(angle);
        point->y = GRAPH_HEIGHT / 2.0 + reach * (GRAPH_HEIGHT / 2.0 - 1.5 * NODE) * sin(angle);
        placed += !middle;
    }
}

/* A stated wait bends, so that two ranks that wait for each other show two arrows. */
static void draw_edge(struct point from, struct point to, bool stated, FILE *out)
{
    double length = KEEL_GREATER(hypot(to.x - from.x, to.y - from.y), 1);
    double dx = (to.x - from.x) / length, dy = (to.y - from.y) / length, bend = stated ? 22 : 0;
    fprintf(out, "<path class=\"edge%s\" marker-end=url(#arrow) d=\"M%.1f %.1fQ%.1f %.1f %.1f %.1f\"/>\n",
            stated ? "" : " inferred", from.x + dx * NODE, from.y + dy * NODE,
            (from.x + to.x) / 2 + dy * bend, (from.y + to.y) / 2 - dx * bend, to.x - dx * (NODE + 4),
            to.y - dy * (NODE + 4));
}

static void draw_node(const json_t *lane, struct point at, FILE *out)
{
    const char *kind = json_is_true(json_object_get(lane, "culprit")) ? "cause"
                       : json_is_true(json_object_get(lane, "waits")) ? "wait"
                                                                      : "end";
    char label[24] = "?";
    if (keel_number_at(lane, "rank") >= 0)
        snprintf(label, sizeof label, "%lld", keel_number_at(lane, "rank"));
    fprintf(out, "<g><title>");
    keel_print_escaped(keel_text_at(lane, "who"), out);
    fprintf(out, "</title><circle class=%s cx=%.1f cy=%.1f r=%d />", kind, at.x, at.y,
            NODE + (strlen(label) > 3 ? 6 : 0));
    fprintf(out, "<text class=inside x=%.1f y=%.1f text-anchor=middle>%s</text></g>\n", at.x, at.y + 4,
            label);
}

void keel_draw_waits(const json_t *charts, FILE *out)
{
    const json_t *lanes = json_object_get(charts, "lanes"), *edges = json_object_get(charts, "edges");
    struct point points[MOST_LANES] = {0};
    if (json_array_size(edges) == 0)
        return;
    place_nodes(lanes, edges, points);
    bool stated = json_is_true(json_object_get(json_array_get(edges, 0), "stated"));
    fprintf(out,
            "<div><h2>Who waited for whom%s</h2>\n<svg id=waits viewBox=\"0 0 %d %d\"><marker id=arrow "
            "refX=5 refY=3 "
            "markerWidth=6 markerHeight=6 orient=auto><path class=end d=\"M0 0L6 3L0 6z\"/></marker>\n",
            stated ? "" : " (inferred)", GRAPH_WIDTH, GRAPH_HEIGHT);
    for (size_t i = 0; i < json_array_size(edges); i++) {
        const json_t *edge = json_array_get(edges, i);
        draw_edge(points[keel_number_at(edge, "from")], points[keel_number_at(edge, "to")], stated, out);
    }
    for (size_t i = 0; i < MOST_LANES; i++)
        if (points[i].used)
            draw_node(json_array_get(lanes, i), points[i], out);
    fputs("</svg></div>\n", out);
}
