/* From the ranks' standings to JSON. A page may hold anything, so no value from it is trusted as an index. */
#include "status/status.h"

#include <string.h>

#include "wire/message.h"

enum health { STOPPED, SUSPECT, UNHEARD, STARTING, EXITED, IN_SECTION, WAITING, RUNNING };

const char *const keel_health_names[KEEL_HEALTHS] = {"stopped", "suspect", "unheard", "starting",
                                                     "exited",  "section", "waiting", "running"};

const char *const keel_node_roles[KEEL_ROLES] = {"working", "spare", "retired", "lost"};

static enum health health_of(const struct keel_standing *standing)
{
    if (standing->presence == KEEL_UNHEARD || standing->presence == KEEL_STOPPED)
        return standing->presence == KEEL_UNHEARD ? UNHEARD : STOPPED;
    if (standing->presence != KEEL_ALIVE)
        return standing->presence == KEEL_EXITED ? EXITED : STARTING;
    if (standing->suspected || standing->slow_percent)
        return SUSPECT;
    if (standing->phase == KEEL_PHASE_STARTING)
        return STARTING;
    return standing->wait ? WAITING : standing->section[0] ? IN_SECTION : RUNNING;
}

static void set_text(json_t *rank, const char *key, const char *text)
{
    json_object_set_new(rank, key, json_string(text));
}

static void set_seconds(json_t *rank, const char *key, int64_t ns)
{
    json_object_set_new(rank, key, json_real((double)ns / 1e9));
}

/* The name is the program's, and ends up on a terminal. */
static void set_section(json_t *rank, const struct keel_standing *standing)
{
    char name[sizeof standing->section + 1] = "";
    memcpy(name, standing->section, sizeof standing->section);
    json_t *as_utf8 = json_string(name);
    for (unsigned char *next = (unsigned char *)name; *next; next++)
        if (*next < ' ' || *next == 0x7f || (*next >= 0x80 && !as_utf8))
            *next = '?';
    json_decref(as_utf8);
    set_text(rank, "section", name);
}

static void add_activity(json_t *rank, const struct keel_standing *standing)
{
    static const char *const awaited[] = {[KEEL_WAIT_PEER] = "rank",
                                          [KEEL_WAIT_ADDRESSES] = "addresses",
                                          [KEEL_WAIT_LOOP] = "loop",
                                          [KEEL_WAIT_STORE] = "store",
                                          [KEEL_WAIT_COURIER] = "courier"};
    if (standing->in_call)
        set_text(rank, "operation", keel_call_name(standing->call.kind));
    if (standing->wait && standing->wait < KEEL_COUNT_OF(awaited))
        set_text(rank, "waits_for", awaited[standing->wait]);
    if (standing->wait == KEEL_WAIT_PEER)
        json_object_set_new(rank, "awaited", json_integer(standing->awaited));
    if (standing->section[0])
        set_section(rank, standing);
    if (standing->suspected || standing->slow_percent)
        set_text(rank, "suspect",
                 keel_fault_kind_name(standing->suspected ? standing->suspected : KEEL_FAULT_SLOW));
    if (standing->slow_percent)
        json_object_set_new(rank, "cost", json_real(standing->slow_percent / 100.0));
}

static json_t *rank_of(const struct keel_standing *standing, int number)
{
    json_t *rank = json_pack("{s:i, s:s}", "rank", number, "health", keel_health_names[health_of(standing)]);
    if (standing->presence == KEEL_UNHEARD)
        return rank;
    json_object_set_new(rank, "node", json_integer(standing->node));
    if (standing->phase != KEEL_PHASE_STARTING && standing->step <= INT64_MAX)
        json_object_set_new(rank, "step", json_integer((json_int_t)standing->step));
    if (!standing->pid)
        return rank;
    json_object_set_new(rank, "pid", json_integer(standing->pid));
    add_activity(rank, standing);
    set_seconds(rank, "still_seconds", standing->still_ns);
    set_seconds(rank, "waited_seconds", standing->waited_ns);
    if (standing->step_ns)
        set_seconds(rank, "step_seconds", standing->step_ns);
    return rank;
}

json_t *keel_status_ranks(const struct keel_standing *standings, int world)
{
    json_t *ranks = json_array();
    for (int rank = 0; rank < world; rank++)
        json_array_append_new(ranks, rank_of(&standings[rank], rank));
    return ranks;
}
