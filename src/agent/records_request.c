#include "agent/records.h"

#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "agent/desk.h"
#include "agent/internal.h"
#include "control/bytes.h"

#define TIME_TO_WRITE (3 * KEEL_SECOND)

struct keel_records_request {
    struct keel_records_request *next;
    struct keel_agent *agent;
    struct keel_caller *caller;
    struct event *timer;
    uint64_t id;
    int places, unanswered;
    json_t *files;
};

static void conclude(evutil_socket_t fd, short what, void *context)
{
    (void)fd, (void)what;
    struct keel_records_request *request = context, **link = &request->agent->records_requests;
    while (*link != request)
        link = &(*link)->next;
    *link = request->next;
    keel_desk_answer(request->caller,
                     json_pack("{s:o, s:i}", "files", request->files, "nodes", request->places));
    event_free(request->timer);
    free(request);
}

static void take_answer(struct keel_agent *agent, const struct keel_packet *answer)
{
    struct keel_records_request *request = agent->records_requests;
    while (request && request->id != answer->number)
        request = request->next;
    if (!request)
        return;
    if (answer->blob && memchr(answer->blob->data, '\0', answer->blob->size))
        json_array_append_new(request->files, keel_json_text(answer->blob->data));
    if (--request->unanswered == 0)
        keel_timer_set(request->timer, 0);
}

static void give_answer(struct keel_agent *agent, const struct keel_packet *request, const char *file)
{
    char path[2 * PATH_MAX], link[32], folder[PATH_MAX] = "";
    struct keel_packet answer = {.type = KEEL_PACKET_RECORDED, .number = request->number};
    /* Unlike realpath, this does not ask the disk. */
    snprintf(link, sizeof link, "/proc/self/fd/%d", agent->job_dir);
    if (file && readlink(link, folder, sizeof folder - 1) > 0)
        answer.blob = keel_blob_of(path, (size_t)snprintf(path, sizeof path, "%s/%s", folder, file) + 1);
    if (request->node == agent->config->node_rank)
        take_answer(agent, &answer);
    else
        keel_peers_send_to(agent->peers, &(struct keel_seat){.member = request->from, .node = request->node},
                           answer);
    keel_blob_drop(answer.blob);
}

void keel_records_on_packet(struct keel_agent *agent, const struct keel_packet *packet)
{
    if (packet->type == KEEL_PACKET_RECORD)
        keel_records_save_on_request(agent, packet, give_answer);
    else
        take_answer(agent, packet);
}

void keel_records_serve(struct keel_agent *agent, struct keel_caller *caller, const json_t *fields)
{
    (void)fields;
    struct keel_scene scene = keel_agent_scene(agent);
    if (!scene.view) {
        keel_desk_refuse(caller, "node %d is not a member of the job at present",
                         (int)agent->config->node_rank);
        return;
    }
    struct keel_records_request *request = keel_allocate(1, sizeof *request);
    *request = (struct keel_records_request){.next = agent->records_requests,
                                             .agent = agent,
                                             .caller = caller,
                                             .timer = evtimer_new(agent->base, conclude, request),
                                             .id = keel_random_id(),
                                             .places = scene.roster->places,
                                             .unanswered = scene.roster->places,
                                             .files = json_array()};
    agent->records_requests = request;
    keel_timer_set(request->timer, TIME_TO_WRITE);
    struct keel_packet packet = {
        .type = KEEL_PACKET_RECORD, .node = (int32_t)agent->config->node_rank, .number = request->id};
    for (int place = 0; place < scene.roster->places; place++) {
        const struct keel_seat *holder = keel_scene_holder(scene, place);
        if (!holder)
            take_answer(agent, &packet);
        else if (holder->member == agent->member)
            keel_records_save_on_request(agent, &packet, give_answer);
        else
            keel_peers_send_to(agent->peers, holder, packet);
    }
}

void keel_records_end_requests(struct keel_agent *agent)
{
    for (struct keel_records_request *request = agent->records_requests, *next; request; request = next) {
        next = request->next;
        conclude(-1, 0, request);
    }
}
