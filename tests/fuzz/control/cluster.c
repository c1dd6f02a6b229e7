/* The decisions of four agents, one of them spare, which pass each other their packets. The input's second
 * byte chooses their policy. Parts are events at node N, or at all nodes if there is no N:
 *   start N, kill N, tick   a new agent, its death, and as many ticks as the first byte says
 *   ranks N                 each rank there has the event of the first byte
 *   answer N                to the round of saving or loading
 *   order N                 the strategy of the first byte, about the node of the second
 *   frame N                 a packet whose type is the first byte, from the node of the second
 * A frame is made as its sender would, and then altered: each three bytes more are a place and a value. */
#include <stdlib.h>

#include "base/settings.h"
#include "control.h"
#include "control/internal.h"

enum { NODES = 4, RANKS = 2, WORLD = (NODES - 1) * RANKS };
enum { MOST_TICKS = 15, MOST_PACKETS = 400 }; /* for an event: altered members may quarrel for ever */
#define TICK (100 * KEEL_MS)

struct mail {
    int node;
    struct keel_packet packet;
};

static struct {
    uint8_t policy;
    int64_t now_ns;
    uint64_t members;
    struct keel_cluster *nodes[NODES];
    struct keel_bytes mail;
    bool has_run;
} job;

static bool is_span(struct keel_rank_span ranks)
{
    return ranks.first >= 0 && ranks.count >= 0 && ranks.first <= NODES * KEEL_MAX_LOCAL_RANKS - ranks.count;
}

/* What the agent counts on when it tells the news. */
static void check_news(const struct keel_item *news)
{
    CHECK(keel_item_text(news)[news->size] == '\0');
    if (news->kind == KEEL_ITEM_LOST || news->kind == KEEL_ITEM_SEATED)
        CHECK(is_span(news->loss.ranks));
    if (news->kind == KEEL_ITEM_VERDICT)
        CHECK(is_span(news->verdict.lost));
    job.has_run |= news->kind == KEEL_ITEM_RUNNING;
}

static void do_duties(struct keel_cluster *cluster)
{
    for (struct keel_duty duty; keel_cluster_next(cluster, &duty);) {
        if (duty.kind == KEEL_DO_SEND || duty.kind == KEEL_DO_PACK) {
            CHECK(memchr(duty.contact.address, '\0', sizeof duty.contact.address));
            keel_blob_share(duty.packet.blob);
            keel_bytes_append(&job.mail, &(struct mail){duty.node, duty.packet}, sizeof(struct mail));
        }
        if (duty.kind == KEEL_DO_TELL)
            check_news(duty.news);
        CHECK(duty.kind != KEEL_DO_HOST || (duty.place >= 0 && duty.place < NODES - 1));
        CHECK(duty.kind != KEEL_DO_ADRIFT || (duty.lost >= 0 && duty.lost < NODES));
    }
}

static struct keel_cluster *cluster_at(int node)
{
    return node >= 0 && node < NODES ? job.nodes[node] : NULL;
}

static void deliver(struct mail mail)
{
    struct keel_cluster *receiver = cluster_at(mail.node), *sender = cluster_at(mail.packet.node);
    if (receiver)
        keel_cluster_on_packet(receiver, job.now_ns, &mail.packet);
    else if (sender)
        keel_cluster_on_hangup(sender, job.now_ns, mail.node, mail.packet.to, true);
    if (receiver || sender)
        do_duties(receiver ? receiver : sender);
}

static void deliver_all(void)
{
    for (int node = 0; node < NODES; node++)
        if (job.nodes[node])
            do_duties(job.nodes[node]);
    for (size_t i = 0; i < job.mail.size / sizeof(struct mail); i++) {
        struct mail mail = ((struct mail *)job.mail.data)[i];
        if (i < MOST_PACKETS)
            deliver(mail);
        keel_blob_drop(mail.packet.blob);
    }
    job.mail.size = 0;
}

static void kill_agent(int node)
{
    uint64_t member = job.nodes[node] ? keel_self(job.nodes[node])->member : 0;
    keel_cluster_destroy(job.nodes[node]);
    job.nodes[node] = NULL;
    for (int other = 0; member && other < NODES; other++)
        if (job.nodes[other])
            keel_cluster_on_hangup(job.nodes[other], job.now_ns, node, member, false);
}

static void start_agent(int node)
{
    struct keel_cluster_options options = {
        .self = {.seat = {.member = ++job.members, .node = node, .place = KEEL_NO_PLACE}, NODES, 1, RANKS},
        .policy = {.recover = !(job.policy & 1),
                   .max_restarts = 3,
                   .stuck_after_ns = job.policy & 16 ? KEEL_AUTO : 20 * TICK,
                   .managed = job.policy & 2,
                   .choice_ns = 10 * TICK,
                   .fewest_places = 1,
                   .elastic = job.policy & 4},
        .resumes = job.policy & 8,
        .tick_ns = TICK,
        .reach_ns = 20 * TICK,
        .join_ns = 20 * TICK,
        .replace_ns = 10 * TICK};
    kill_agent(node);
    CHECK((job.nodes[node] = keel_cluster_create(&options, job.now_ns)));
}

static void tick(void)
{
    job.now_ns += TICK;
    for (int node = 0; node < NODES; node++)
        if (job.nodes[node])
            keel_cluster_on_timer(job.nodes[node], job.now_ns);
    deliver_all();
}

static struct keel_rank_span ranks_of(const struct keel_cluster *cluster)
{
    struct keel_scene scene = keel_cluster_scene(cluster);
    if (!scene.view)
        return (struct keel_rank_span){0};
    struct keel_rank_span ranks =
        keel_roster_ranks(scene.roster, keel_scene_seat(scene, keel_self(cluster)->node)->place);
    return (struct keel_rank_span){ranks.first, KEEL_LESSER(ranks.count, RANKS)};
}

static struct keel_item event_of(const struct keel_cluster *cluster, int rank, int type)
{
    const struct keel_view *view = keel_cluster_scene(cluster).view;
    struct keel_event event = {.type = type % (KEEL_EV_DIED + 1),
                               .rank = rank,
                               .epoch = view ? view->course.epoch : 0,
                               .halt = view ? view->course.halts : 0,
                               .abilities = UINT32_MAX,
                               .timeout_ns = 10 * TICK,
                               .ready = {.held = {1, 2}, .replaceable = true, .written_in = {1, 1}}};
    return (struct keel_item){.kind = KEEL_ITEM_EVENT, .event = event};
}

static void report(struct keel_cluster *cluster, struct keel_item item)
{
    keel_cluster_on_report(cluster, job.now_ns, item, NULL, 0);
}

static void answer_round(struct keel_cluster *cluster)
{
    const struct keel_view *view = keel_cluster_scene(cluster).view;
    struct keel_holding holding = {{{1, 1}, {2, 1}}};
    if (view)
        report(cluster, (struct keel_item){.kind = KEEL_ITEM_HAVE,
                                           .answer = {view->saving.round, .own = holding, .ward = holding,
                                                      .serial = 1, .loaded = {2, WORLD}}});
}

static void append_blob(struct keel_bytes *frame, const struct keel_cluster *sender, uint32_t type)
{
    const struct keel_blob *view = sender->accepted;
    if (type == KEEL_PACKET_JOIN) {
        keel_bytes_append(frame, &sender->options.self, sizeof sender->options.self);
    } else if (type == KEEL_PACKET_INVITE) {
        keel_bytes_append(frame, &sender->leader, sizeof sender->leader);
    } else if (type == KEEL_PACKET_ROSTER && sender->roster) {
        keel_bytes_append(frame, sender->roster->data, sender->roster->size);
    } else if (type == KEEL_PACKET_REPORTS) {
        struct keel_item item = event_of(sender, ranks_of(sender).first, KEEL_EV_DIED);
        item.report = sender->outbox.last + 1;
        keel_items_append(frame, item, NULL, 0);
    } else if (view &&
               (type == KEEL_PACKET_PROPOSE || type == KEEL_PACKET_COMMIT || type == KEEL_PACKET_VOTE)) {
        keel_bytes_append(frame, view->data, view->size);
        struct keel_item news = {.kind = KEEL_ITEM_NOTE, .number = keel_view_in(view)->news_count + 1};
        keel_items_append(frame, news, NULL, 0);
        struct keel_view *next = (struct keel_view *)(frame->data + sizeof(struct keel_packet));
        next->stamp.version++;
        next->news_count++;
        next->news_size += (uint32_t)keel_item_span(&news);
    }
}

static void take_frame(struct keel_cluster *receiver, const struct part *part)
{
    struct keel_cluster *sender = job.nodes[byte_at(part, 1) % NODES];
    struct keel_bytes frame = {0};
    if (!sender)
        return;
    struct keel_packet packet = {.type = byte_at(part, 0) % KEEL_PACKET_FENCE,
                                 .node = keel_self(sender)->node,
                                 .from = keel_self(sender)->member,
                                 .to = keel_self(receiver)->member,
                                 .job = sender->job,
                                 .term = sender->term,
                                 .accepted = keel_stamp_of(sender->accepted)};
    keel_bytes_append(&frame, &packet, sizeof packet);
    append_blob(&frame, sender, packet.type);
    sender->outbox.last += packet.type == KEEL_PACKET_REPORTS;
    for (size_t at = 2; at + 3 <= part->size; at += 3) {
        size_t place = (size_t)(byte_at(part, at) | byte_at(part, at + 1) << 8) % (frame.size + 1);
        if (place == frame.size)
            keel_bytes_insert(&frame, place, 1);
        frame.data[place] = part->text[at + 2];
    }
    memcpy(&packet, frame.data, sizeof packet);
    packet.blob = frame.size > sizeof packet
                      ? keel_blob_of(frame.data + sizeof packet, frame.size - sizeof packet)
                      : NULL;
    keel_cluster_on_packet(receiver, job.now_ns, &packet);
    keel_blob_drop(packet.blob);
    keel_bytes_free(&frame);
}

static void play_at(int node, const struct part *part)
{
    struct keel_cluster *cluster = job.nodes[node];
    struct keel_rank_span ranks = cluster ? ranks_of(cluster) : (struct keel_rank_span){0};
    if (part_is(part, "start"))
        start_agent(node);
    else if (!cluster)
        return;
    else if (part_is(part, "kill"))
        kill_agent(node);
    else if (part_is(part, "frame"))
        take_frame(cluster, part);
    else if (part_is(part, "answer"))
        answer_round(cluster);
    else if (part_is(part, "order"))
        report(cluster,
               (struct keel_item){.kind = KEEL_ITEM_ORDER,
                                  .order = {.strategy = byte_at(part, 0), .node = byte_at(part, 1)}});
    else if (part_is(part, "ranks"))
        for (int rank = ranks.first; rank < ranks.first + ranks.count; rank++)
            report(cluster, event_of(cluster, rank, byte_at(part, 0)));
}

bool fuzz_cluster(const struct input *input)
{
    memset(&job, 0, sizeof job);
    job.policy = byte_at(input->parts, 1);
    job.now_ns = TICK;
    for (const struct part *part = input->parts + 1; part < input->parts + input->count; part++) {
        for (int node = 0; node < NODES; node++)
            if (part_number(part) < 0 || part_number(part) % NODES == node)
                play_at(node, part);
        deliver_all();
        for (int i = 0; part_is(part, "tick") && i < (byte_at(part, 0) & MOST_TICKS); i++)
            tick();
    }
    for (int node = 0; node < NODES; node++)
        keel_cluster_destroy(job.nodes[node]);
    keel_bytes_free(&job.mail);
    return job.has_run;
}
