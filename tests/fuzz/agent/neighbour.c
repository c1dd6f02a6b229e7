/* Node 1 is the real decisions with no agent around them. Links to it only queue frames. */
#include "control/soundness.h"
#include "link/link.h"
#include "world.h"

/* A peer is trusted with the size of a letter, for which memory is taken at once. */
#define LARGEST_LETTER KEEL_MIB

struct keel_link {
    struct keel_link *next;
    uint64_t tag;
};

static struct {
    struct keel_cluster *cluster;
    struct keel_link_handlers handlers;
    struct keel_link *links, *own; /* the second is the one that it calls on */
    uint64_t agent, last_number;
} neighbour;

static struct keel_link *add_link(void)
{
    struct keel_link *link = keel_allocate(1, sizeof *link);
    link->next = neighbour.links;
    return neighbour.links = link;
}

/* These take the place of src/link. */

int keel_links_create(struct event_base *base, const struct keel_tls_options *tls, const char *binding,
                      int64_t patience_ns, struct keel_link_handlers handlers, struct keel_links **links,
                      struct keel_error *err)
{
    (void)base, (void)tls, (void)binding, (void)patience_ns, (void)err;
    neighbour.handlers = handlers;
    *links = NULL;
    return KEEL_OK;
}

void keel_links_destroy(struct keel_links *links, int64_t linger_ns)
{
    (void)links, (void)linger_ns;
}

int keel_links_listen(struct keel_links *links, const char *address, int port, int *port_out,
                      struct keel_error *err)
{
    (void)links, (void)address, (void)err;
    *port_out = port;
    return KEEL_OK;
}

struct keel_link *keel_link_dial(struct keel_links *links, const char *host, int port)
{
    (void)links, (void)host, (void)port;
    return add_link();
}

void keel_link_send(struct keel_link *link, const struct iovec *parts, int count)
{
    (void)link;
    struct keel_packet packet = *(const struct keel_packet *)parts[0].iov_base;
    packet.blob = count > 1 ? keel_blob_of(parts[1].iov_base, parts[1].iov_len) : NULL;
    if (packet.type >= KEEL_PACKET_FENCE)
        neighbour.last_number = packet.number;
    else if (neighbour.cluster)
        keel_cluster_on_packet(neighbour.cluster, keel_now(), &packet);
    keel_blob_drop(packet.blob);
}

void keel_link_close(struct keel_link *link)
{
    if (link == neighbour.own)
        neighbour.own = NULL;
}

size_t keel_link_backlog(const struct keel_link *link)
{
    (void)link;
    return 0;
}

uint64_t *keel_link_tag(struct keel_link *link)
{
    return &link->tag;
}

const char *keel_link_local_address(const struct keel_link *link)
{
    (void)link;
    return "127.0.0.1";
}

const char *keel_link_peer_address(const struct keel_link *link)
{
    return keel_link_local_address(link);
}

static void deliver(struct keel_packet packet, struct iovec blob)
{
    char *frame = keel_allocate(1, sizeof packet + blob.iov_len);
    memcpy(frame, &packet, sizeof packet);
    if (blob.iov_len)
        memcpy(frame + sizeof packet, blob.iov_base, blob.iov_len);
    if (!neighbour.own)
        neighbour.own = add_link();
    neighbour.handlers.on_frame(neighbour.handlers.owner, neighbour.own, frame, sizeof packet + blob.iov_len);
    free(frame);
}

void neighbour_open(const struct keel_agent *agent)
{
    struct keel_cluster_options options = {
        .self =
            {.seat = {.member = NEIGHBOUR, .node = 1, .place = KEEL_NO_PLACE, .contact.port = 1, .host = "b"},
             .nodes = 2,
             .ranks = 2},
        .policy = keel_agent_policy(agent),
        .tick_ns = agent->config->node_timeout_ns / KEEL_TICKS_TO_LOSS,
        .reach_ns = 60 * KEEL_SECOND,
        .join_ns = 60 * KEEL_SECOND,
        .replace_ns = 60 * KEEL_SECOND};
    neighbour.agent = agent->member;
    CHECK((neighbour.cluster = keel_cluster_create(&options, keel_now())));
}

void neighbour_close(void)
{
    keel_cluster_destroy(neighbour.cluster);
    for (struct keel_link *link; (link = neighbour.links); free(link))
        neighbour.links = link->next;
    memset(&neighbour, 0, sizeof neighbour);
}

void neighbour_act(void)
{
    if (!neighbour.cluster)
        return;
    if (keel_cluster_wake_at(neighbour.cluster) <= keel_now())
        keel_cluster_on_timer(neighbour.cluster, keel_now());
    for (struct keel_duty duty; keel_cluster_next(neighbour.cluster, &duty);) {
        struct keel_blob *blob = duty.packet.blob;
        if (duty.kind == KEEL_DO_SEND)
            deliver(duty.packet, blob ? (struct iovec){blob->data, blob->size} : (struct iovec){0});
    }
}

void neighbour_hang_up(bool for_good)
{
    struct keel_link *link = neighbour.own;
    neighbour.own = NULL;
    if (for_good) {
        keel_cluster_destroy(neighbour.cluster);
        neighbour.cluster = NULL;
    }
    if (link)
        neighbour.handlers.on_end(neighbour.handlers.owner, link,
                                  for_good ? KEEL_LINK_REFUSED : KEEL_LINK_CLOSED, "it has hung up");
}

void neighbour_report(struct keel_item report, struct iovec text)
{
    const struct keel_roster *roster =
        neighbour.cluster ? keel_cluster_scene(neighbour.cluster).roster : NULL;
    if (roster && keel_item_is_sound(roster, &report))
        keel_cluster_on_report(neighbour.cluster, keel_now(), report, text.iov_base, text.iov_len);
}

void neighbour_send(struct sketch sketch, bool is_answer)
{
    struct keel_packet packet = {.type = KEEL_PACKET_FENCE + sketch.kind % 16,
                                 .node = 1 ^ sketch.kind / 16,
                                 .from = NEIGHBOUR,
                                 .to = neighbour.agent};
    fill_fields(&packet.number, &packet.blob, sketch);
    if (is_answer)
        packet.number = neighbour.last_number;
    if (packet.type == KEEL_PACKET_FENCE)
        packet.more %= LARGEST_LETTER;
    if (neighbour.cluster)
        deliver(packet, sketch.payload);
}
