/* Packets of the data path, and the one-sided requests that they carry.
 *
 * A part "request" goes to the server, and "packet" to a net in which a receive, a long send and a call are
 * pending. The net is the real one, over a provider that takes all operations and ends none. */
#include <rdma/fi_tagged.h>
#include <stdlib.h>
#include <string.h>

#include "fabric/net_internal.h"
#include "harness/fuzz.h"
#include "rma/internal.h"

enum { PART = 256, BASE = 0x10000, WINDOW = KEEL_GUARD_SPACE + PART, PACKET = 512, LONG_MESSAGE = 1024 };
enum { SHORT_TAG = 1, LONG_TAG };

static struct keel_rma rma = {.epoch = 1, .packet_size = PACKET, .lock = PTHREAD_MUTEX_INITIALIZER};
static char *window;
static bool all_done;

/* Unless it is done, nothing has changed; and no request reaches past the guard's word into its page. */
static size_t serve(void *context, const void *request, size_t size, void *answer)
{
    static const char zeros[KEEL_GUARD_SPACE];
    char before[PART], *exact_request = exact_copy(request, size);
    memcpy(before, window + KEEL_GUARD_SPACE, PART);
    size_t answer_size = keel_rma_serve(context, exact_request, size, answer);
    bool done = ((struct keel_rma_answer *)answer)->outcome == KEEL_ANSWER_DONE;
    CHECK(answer_size >= sizeof(struct keel_rma_answer) && answer_size <= PACKET);
    CHECK(done || memcmp(before, window + KEEL_GUARD_SPACE, PART) == 0);
    CHECK(memcmp(window + sizeof(uint64_t), zeros, KEEL_GUARD_SPACE - sizeof(uint64_t)) == 0);
    memset(window, 0, sizeof(uint64_t)); /* else the next would wait for the guard */
    all_done &= done;
    free(exact_request);
    return answer_size;
}

/* What a provider would read or write must be there. */
static void touch(const void *data, size_t size)
{
    free(exact_copy(data, size));
}

static ssize_t send_packet(struct fid_ep *ep, const struct fi_msg *message, uint64_t flags)
{
    (void)ep, (void)flags;
    for (size_t i = 0; i < message->iov_count; i++)
        touch(message->msg_iov[i].iov_base, message->msg_iov[i].iov_len);
    return 0;
}

static ssize_t send_piece(struct fid_ep *ep, const struct fi_msg_tagged *message, uint64_t flags)
{
    (void)ep, (void)flags;
    touch(message->msg_iov->iov_base, message->msg_iov->iov_len);
    return 0;
}

static ssize_t receive_piece(struct fid_ep *ep, void *data, size_t size, void *descriptor, fi_addr_t from,
                             uint64_t tag, uint64_t ignored, void *context)
{
    (void)ep, (void)descriptor, (void)from, (void)tag, (void)ignored, (void)context;
    touch(data, size);
    return 0;
}

static int insert_address(struct fid_av *av, const void *name, size_t count, fi_addr_t *address,
                          uint64_t flags, void *context)
{
    (void)av, (void)name, (void)flags, (void)context;
    *address = 0;
    return (int)count;
}

static struct keel_net *open_net(void)
{
    static struct fi_ops_msg messages = {.sendmsg = send_packet};
    static struct fi_ops_tagged tagged = {.recv = receive_piece, .sendmsg = send_piece};
    static struct fid_ep ep = {.msg = &messages, .tagged = &tagged};
    static struct fi_ops_av inserting = {.insert = insert_address};
    static struct fid_av av = {.ops = &inserting};
    static struct fi_domain_attr domain;
    static struct fi_info info = {.domain_attr = &domain};
    static const struct keel_address peer = {.size = 1};
    struct keel_net *net = calloc(1, sizeof *net);
    struct keel_peer **peers = calloc(1, sizeof *peers);
    CHECK(net && peers);
    *net = (struct keel_net){
        .provider.info = &info,
        .log_level = -1,
        .eager_size = PACKET,
        .piece_size = LONG_MESSAGE / 2,
        .tag_mask = UINT64_MAX,
        .server = serve,
        .server_context = &rma,
        .lock = PTHREAD_MUTEX_INITIALIZER,
        .end = {.epoch = 1, .ep = &ep, .av = &av, .addresses = &peer, .peers = peers, .count = 1},
        .thread.kick_fd = -1};
    TAILQ_INIT(&net->end.receives.ops);
    TAILQ_INIT(&net->end.unused[false]);
    TAILQ_INIT(&net->end.unused[true]);
    return net;
}

static void take_packets(const struct input *input)
{
    static char sent[LONG_MESSAGE], received[LONG_MESSAGE], early[PART], late[PART], answer[PART];
    struct keel_transfer transfers[5];
    struct keel_net *net = open_net();
    keel_net_send(net, 0, LONG_TAG, sent, sizeof sent, &transfers[0]);
    keel_net_call(net, 0, (struct keel_net_request){.head = sent, .head_size = 8}, answer, sizeof answer,
                  &transfers[1]);
    keel_net_receive(net, 0, LONG_TAG, received, sizeof received, &transfers[2]);
    keel_net_receive(net, 0, SHORT_TAG, early, sizeof early, &transfers[3]);
    for (const struct part *part = input->parts; part < input->parts + input->count; part++) {
        if (strcmp(part->name, "packet") != 0 || part->size > sizeof(struct keel_packet) + PACKET)
            continue;
        struct keel_packet *packet = exact_copy(part->text, part->size);
        keel_packet_take(net, packet, part->size);
        free(packet);
    }
    keel_net_receive(net, 0, SHORT_TAG, late, sizeof late, &transfers[4]);
    all_done &= (*net->end.peers)->packets_in > 0;
    net->end.ep = NULL;
    net->end.av = NULL;
    keel_endpoint_close(net);
    for (size_t i = 0; i < KEEL_COUNT_OF(transfers); i++)
        CHECK(transfers[i].status != KEEL_PENDING);
    free(net);
}

static void allocate_window(void)
{
    struct keel_allocation *allocation = calloc(1, sizeof *allocation + sizeof *allocation->parts);
    CHECK(allocation && (window = malloc(WINDOW)));
    allocation->epoch = 1;
    allocation->parts[0] = (struct keel_rma_part){.base = BASE, .size = PART, .window = window};
    TAILQ_INIT(&rma.allocations);
    TAILQ_INSERT_HEAD(&rma.allocations, allocation, link);
}

bool fuzz(struct input *input)
{
    static uint64_t answer[PACKET / sizeof(uint64_t)];
    if (!window)
        allocate_window();
    memset(window, 0, WINDOW);
    all_done = input->count > 1;
    for (const struct part *part = input->parts; part < input->parts + input->count; part++)
        if (strcmp(part->name, "request") == 0 && part->size <= PACKET)
            serve(&rma, part->text, part->size, answer);
    if (part_named(input, "packet"))
        take_packets(input);
    return all_done;
}
