/* What the server tells and asks its agent. */
#include "pmi/internal.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <xxhash.h>

/* A fence or a question that the agent has yet to answer. */
struct keel_pmi_errand {
    struct keel_pmi_errand *next;
    uint64_t id;
    keel_pmi_on_result *on_result;
    void *context;
};

void *keel_pmi_copy(const void *data, size_t size)
{
    void *copy = keel_allocate(size + 1, 1);
    return data ? memcpy(copy, data, size) : copy;
}

void keel_pmi_say(struct keel_pmi_server *server, enum keel_log_level level, const char *format, ...)
{
    if (level == KEEL_DEBUG && !server->limits.debug)
        return;
    char text[1000];
    va_list args;
    va_start(args, format);
    vsnprintf(text, sizeof text, format, args);
    va_end(args);
    keel_pmi_send(
        server->channel,
        (struct keel_pmi_message){.kind = KEEL_PMI_SAY, .number = level, .data = text, .size = strlen(text)});
}

/* The ranks are left waiting: one that was turned away would run as a job of its own. */
void keel_pmi_give_up(struct keel_pmi_server *server, const char *why)
{
    if (!server->failed)
        keel_pmi_send(server->channel,
                      (struct keel_pmi_message){.kind = KEEL_PMI_FAILED, .data = why, .size = strlen(why)});
    server->failed = true;
}

void keel_pmi_report(struct keel_pmi_server *server, enum keel_pmi_finding kind, json_t *finding)
{
    char *text = json_dumps(finding, JSON_COMPACT);
    if (!text)
        keel_out_of_memory();
    keel_pmi_send(server->channel,
                  (struct keel_pmi_message){
                      .kind = KEEL_PMI_FINDING, .number = kind, .data = text, .size = strlen(text)});
    free(text);
    json_decref(finding);
}

int keel_pmi_place_of(const struct keel_pmi_server *server, int rank)
{
    return keel_node_of(server->first_ranks, server->places, rank);
}

const char *keel_pmi_host_of(const struct keel_pmi_server *server, int rank)
{
    return json_string_value(
        json_array_get(json_object_get(server->job, "hosts"), (size_t)keel_pmi_place_of(server, rank)));
}

int32_t *keel_pmi_places_of(const struct keel_pmi_server *server, struct keel_pmi_party party, int *count)
{
    int32_t *places = keel_allocate((size_t)server->places, sizeof *places);
    *count = 0;
    for (int i = 0; i < (party.count ? party.count : server->places); i++) {
        int place = party.count ? keel_pmi_place_of(server, party.ranks[i]) : i;
        if (*count == 0 || places[*count - 1] != place)
            places[(*count)++] = place;
    }
    return places;
}

static uint64_t add_errand(struct keel_pmi_server *server, keel_pmi_on_result *on_result, void *context)
{
    struct keel_pmi_errand *errand = keel_allocate(1, sizeof *errand);
    *errand = (struct keel_pmi_errand){server->errands, ++server->last_errand, on_result, context};
    server->errands = errand;
    return errand->id;
}

void keel_pmi_on_answered(struct keel_pmi_server *server, const struct keel_pmi_message *result)
{
    struct keel_pmi_errand **link = &server->errands, *errand;
    while ((errand = *link) && errand->id != result->id)
        link = &errand->next;
    if (!errand)
        return;
    *link = errand->next;
    errand->on_result(server, errand->context, result->number ? result->data : NULL, result->size);
    free(errand);
}

void keel_pmi_ask(struct keel_pmi_server *server, int place, const void *question, size_t size,
                  int64_t timeout_ns, keel_pmi_on_result *on_result, void *context)
{
    keel_pmi_send(server->channel,
                  (struct keel_pmi_message){KEEL_PMI_ASK, place, add_errand(server, on_result, context),
                                            timeout_ns, size, question});
}

void keel_pmi_answer(struct keel_pmi_server *server, uint64_t ticket, const void *answer, size_t size)
{
    keel_pmi_send(server->channel, (struct keel_pmi_message){
                                       .kind = KEEL_PMI_ANSWER, .id = ticket, .data = answer, .size = size});
}

void keel_pmi_fence(struct keel_pmi_server *server, struct keel_pmi_party party, const void *part,
                    size_t size, int64_t timeout_ns, keel_pmi_on_result *on_result, void *context)
{
    XXH128_hash_t name = XXH3_128bits(party.ranks, (size_t)party.count * sizeof *party.ranks);
    struct keel_pmi_fence fence = {.name = {name.low64, name.high64}, .barrier = !part};
    int count;
    int32_t *places = keel_pmi_places_of(server, party, &count);
    fence.places = count == server->places ? 0 : count;
    size_t places_size = (size_t)fence.places * sizeof *places;
    keel_pmi_say(server, KEEL_DEBUG, "enters a fence of %d ranks on %d nodes, with %zu bytes",
                 party.count ? party.count : server->world, count, size);
    keel_pmi_send(server->channel, (struct keel_pmi_message){.kind = KEEL_PMI_FENCE,
                                                             .id = add_errand(server, on_result, context),
                                                             .number = timeout_ns,
                                                             .size = sizeof fence + places_size + size});
    if (bufferevent_write(server->channel, &fence, sizeof fence) < 0 ||
        bufferevent_write(server->channel, places, places_size) < 0 ||
        bufferevent_write(server->channel, part ? part : "", size) < 0)
        keel_out_of_memory();
    free(places);
}
