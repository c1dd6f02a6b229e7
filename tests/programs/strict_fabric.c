/* A libfabric whose TCP providers are as demanding as hardware: short messages, few tag bits, registered
 * memory only, keys and addresses of the provider's choice, one buffer to a send, and often no room.
 * It aborts the process that breaks a rule. It also reverses the order of completions, and has no atomics on
 * floats. With STRICT_FABRIC_TALLY set, a process prints at its end what it has asked of it. */
#include <dlfcn.h>
#include <rdma/fi_atomic.h>
#include <rdma/fi_rma.h>
#include <rdma/fi_tagged.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define EXPORT __attribute__((visibility("default")))
#define RULE(condition) ((condition) ? (void)0 : (fprintf(stderr, "broken: %s\n", #condition), abort()))

enum { LARGEST = 20000, TAG_BITS = 20 };

struct region {
    struct fi_ops ops; /* first, so that a fid leads here */
    const struct fi_ops *real;
    const char *start;
    size_t size;
    uint64_t access;
    bool bound, enabled;
};

/* One provider at a time, so one set of real tables. */
static struct fi_ops_fabric real_fabric, strict_fabric;
static struct fi_ops_domain real_domain, strict_domain;
static struct fi_ops_mr real_mr, strict_mr;
static struct fi_ops_cq real_cq, strict_cq;
static struct fi_ops_msg real_msg, strict_msg;
static struct fi_ops_tagged real_tagged, strict_tagged;
static struct fi_ops_rma real_rma, strict_rma;
static struct fi_ops_atomic real_atomic, strict_atomic;

/* The rest are assignments to the strict table. It is made once for a provider, as other threads use it. */
#define INTERPOSE(table, name, ...)                                                                          \
    do {                                                                                                     \
        if (memcmp(&real_##name, (table), sizeof real_##name) != 0)                                          \
            (void)(real_##name = strict_##name = *(table), __VA_ARGS__);                                     \
        (table) = &strict_##name;                                                                            \
    } while (0)

EXPORT _Atomic size_t strict_last_batch;

static struct {
    _Atomic unsigned send_plain, send_tagged, put, get, sum, fetch, compare;
} tally;

__attribute__((destructor)) static void print_tally(void)
{
    if (getenv("STRICT_FABRIC_TALLY"))
        printf("tally: batch %zu put %u get %u sum %u fetch %u compare %u\n", strict_last_batch, tally.put,
               tally.get, tally.sum, tally.fetch, tally.compare);
}

/* The function of that name in the real library. */
#define REAL(name) (__extension__(__typeof__(name) *) dlsym(dlopen("libfabric.so.1", RTLD_NOW), #name))

static bool refuses(const struct iovec *part, size_t count, void *descriptor, uint64_t access, void *context)
{
    static _Atomic unsigned posts;
    const struct region *region = descriptor;
    const char *start = part->iov_base;
    RULE(count == 1 && part->iov_len <= LARGEST);
    RULE(region && region->enabled && (region->access & access));
    RULE(start >= region->start && start + part->iov_len <= region->start + region->size);
    memset(context, 0xee, sizeof(struct fi_context2));
    return posts++ % 3 == 0;
}

static ssize_t receive(struct fid_ep *ep, void *data, size_t size, void *descriptor, fi_addr_t from,
                       void *context)
{
    if (refuses(&(struct iovec){data, size}, 1, descriptor, FI_RECV, context))
        return -FI_EAGAIN;
    return real_msg.recv(ep, data, size, NULL, from, context);
}

static ssize_t receive_tagged(struct fid_ep *ep, void *data, size_t size, void *descriptor, fi_addr_t from,
                              uint64_t tag, uint64_t ignored, void *context)
{
    RULE(tag >> TAG_BITS == 0);
    if (refuses(&(struct iovec){data, size}, 1, descriptor, FI_RECV, context))
        return -FI_EAGAIN;
    return real_tagged.recv(ep, data, size, NULL, from, tag, ignored, context);
}

#define STRICT_POST(name, type, access, call)                                                                \
    static ssize_t name(struct fid_ep *ep, const struct type *message, uint64_t flags)                       \
    {                                                                                                        \
        struct type plain = *message;                                                                        \
        plain.desc = NULL;                                                                                   \
        if (refuses(message->msg_iov, message->iov_count, message->desc[0], access, message->context))       \
            return -FI_EAGAIN;                                                                               \
        ssize_t rc = (call)(ep, &plain, flags);                                                              \
        tally.name += rc == 0;                                                                               \
        return rc;                                                                                           \
    }

STRICT_POST(send_plain, fi_msg, FI_SEND, real_msg.sendmsg)
STRICT_POST(send_tagged, fi_msg_tagged, FI_SEND, real_tagged.sendmsg)
STRICT_POST(put, fi_msg_rma, FI_WRITE, real_rma.writemsg)
STRICT_POST(get, fi_msg_rma, FI_READ, real_rma.readmsg)

static bool refuses_numbers(const struct fi_ioc *numbers, enum fi_datatype type, void *descriptor,
                            uint64_t access, void *context)
{
    RULE(type != FI_FLOAT);
    struct iovec part = {numbers->addr, numbers->count * (type == FI_INT32 ? 4 : 8)};
    return refuses(&part, 1, descriptor, access, context);
}

/* Checks the operand, and gives the message without its descriptor. */
static bool refuses_atomic(const struct fi_msg_atomic *message, struct fi_msg_atomic *plain)
{
    *plain = *message;
    plain->desc = NULL;
    return refuses_numbers(message->msg_iov, message->datatype, message->desc[0], FI_WRITE, message->context);
}

static ssize_t counted(_Atomic unsigned *count, ssize_t rc)
{
    *count += rc == 0;
    return rc;
}

static ssize_t sum(struct fid_ep *ep, const struct fi_msg_atomic *message, uint64_t flags)
{
    struct fi_msg_atomic plain;
    return refuses_atomic(message, &plain) ? -FI_EAGAIN
                                           : counted(&tally.sum, real_atomic.writemsg(ep, &plain, flags));
}

static ssize_t fetch(struct fid_ep *ep, const struct fi_msg_atomic *message, struct fi_ioc *result,
                     void **descriptor, size_t count, uint64_t flags)
{
    struct fi_msg_atomic plain;
    if (refuses_atomic(message, &plain) ||
        refuses_numbers(result, message->datatype, *descriptor, FI_READ, message->context))
        return -FI_EAGAIN;
    return counted(&tally.fetch, real_atomic.readwritemsg(ep, &plain, result, NULL, count, flags));
}

static ssize_t compare(struct fid_ep *ep, const struct fi_msg_atomic *message, const struct fi_ioc *expected,
                       void **expected_descriptor, size_t expected_count, struct fi_ioc *result,
                       void **descriptor, size_t count, uint64_t flags)
{
    struct fi_msg_atomic plain;
    RULE(*expected_descriptor);
    if (refuses_atomic(message, &plain) ||
        refuses_numbers(result, message->datatype, *descriptor, FI_READ, message->context))
        return -FI_EAGAIN;
    return counted(&tally.compare, real_atomic.compwritemsg(ep, &plain, expected, NULL, expected_count,
                                                            result, NULL, count, flags));
}

static int query_atomic(struct fid_domain *domain, enum fi_datatype type, enum fi_op op,
                        struct fi_atomic_attr *limits, uint64_t flags)
{
    return type == FI_FLOAT ? -FI_EOPNOTSUPP : real_domain.query_atomic(domain, type, op, limits, flags);
}

static int open_endpoint(struct fid_domain *domain, struct fi_info *info, struct fid_ep **ep, void *context)
{
    int modes = info->domain_attr->mr_mode;
    info->domain_attr->mr_mode &= ~FI_MR_LOCAL; /* the real one gets no descriptors */
    int rc = real_domain.endpoint(domain, info, ep, context);
    info->domain_attr->mr_mode = modes;
    if (rc != 0 || info->ep_attr->type != FI_EP_RDM) /* the provider opens connections of its own */
        return rc;
    INTERPOSE((*ep)->msg, msg, strict_msg.recv = receive, strict_msg.sendmsg = send_plain);
    INTERPOSE((*ep)->tagged, tagged, strict_tagged.recv = receive_tagged,
              strict_tagged.sendmsg = send_tagged);
    INTERPOSE((*ep)->rma, rma, strict_rma.writemsg = put, strict_rma.readmsg = get);
    if (!(*ep)->atomic)
        return 0;
    INTERPOSE((*ep)->atomic, atomic, strict_atomic.writemsg = sum, strict_atomic.readwritemsg = fetch,
              strict_atomic.compwritemsg = compare);
    return 0;
}

static ssize_t read_backwards(struct fid_cq *cq, void *buffer, size_t batch)
{
    struct fi_cq_msg_entry *entries = buffer;
    strict_last_batch = batch;
    ssize_t count = real_cq.read(cq, buffer, batch);
    for (ssize_t i = 0; i < count / 2; i++) {
        struct fi_cq_msg_entry first = entries[i];
        entries[i] = entries[count - 1 - i];
        entries[count - 1 - i] = first;
    }
    return count;
}

static int open_queue(struct fid_domain *domain, struct fi_cq_attr *attributes, struct fid_cq **cq,
                      void *context)
{
    RULE(attributes->format == FI_CQ_FORMAT_MSG);
    int rc = attributes->wait_obj == FI_WAIT_NONE ? real_domain.cq_open(domain, attributes, cq, context)
                                                  : -FI_ENOSYS;
    if (rc == 0)
        INTERPOSE((*cq)->ops, cq, strict_cq.read = read_backwards);
    return rc;
}

static int bind_region(struct fid *fid, struct fid *target, uint64_t flags)
{
    RULE(target->fclass == FI_CLASS_EP && flags == 0);
    ((struct region *)fid->ops)->bound = true;
    return 0;
}

static int enable_region(struct fid *fid, int command, void *argument)
{
    struct region *region = (struct region *)fid->ops;
    RULE(command == FI_ENABLE && !argument && region->bound);
    region->enabled = true;
    return 0;
}

static int close_region(struct fid *fid)
{
    struct region *region = (struct region *)fid->ops;
    int rc = region->real->close(fid);
    free(region);
    return rc;
}

static int register_memory(struct fid *fid, const void *memory, size_t size, uint64_t access, uint64_t offset,
                           uint64_t key, uint64_t flags, struct fid_mr **mr, void *context)
{
    struct region *region = malloc(sizeof *region);
    RULE(region && size > 0 && real_mr.reg(fid, memory, size, access, offset, key, flags, mr, context) == 0);
    *region = (struct region){*(*mr)->fid.ops, (*mr)->fid.ops, memory, size, access, false, false};
    region->ops.bind = bind_region;
    region->ops.control = enable_region;
    region->ops.close = close_region;
    (*mr)->fid.ops = &region->ops;
    (*mr)->mem_desc = region;
    return 0;
}

static int open_domain(struct fid_fabric *fabric, struct fi_info *info, struct fid_domain **domain,
                       void *context)
{
    int rc = real_fabric.domain(fabric, info, domain, context);
    if (rc != 0)
        return rc;
    INTERPOSE((*domain)->ops, domain, strict_domain.endpoint = open_endpoint,
              strict_domain.cq_open = open_queue, strict_domain.query_atomic = query_atomic);
    INTERPOSE((*domain)->mr, mr, strict_mr.reg = register_memory);
    return 0;
}

EXPORT int fi_fabric(struct fi_fabric_attr *attributes, struct fid_fabric **fabric, void *context)
{
    int rc = REAL(fi_fabric)(attributes, fabric, context);
    if (rc == 0)
        INTERPOSE((*fabric)->ops, fabric, strict_fabric.domain = open_domain);
    return rc;
}

EXPORT int fi_getinfo(uint32_t version, const char *node, const char *service, uint64_t flags,
                      const struct fi_info *hints, struct fi_info **offers)
{
    int modes = FI_MR_LOCAL | FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY | FI_MR_ENDPOINT;
    RULE((hints->domain_attr->mr_mode & modes) == modes && (hints->mode & FI_CONTEXT2));
    int rc = REAL(fi_getinfo)(version, node, service, flags, hints, offers);
    for (struct fi_info *offer = rc == 0 ? *offers : NULL; offer; offer = offer->next) {
        offer->mode |= FI_CONTEXT2;
        /* A layer does not pass these two on to the provider below it. */
        int lost = strchr(offer->fabric_attr->prov_name, ';') ? FI_MR_VIRT_ADDR | FI_MR_PROV_KEY : 0;
        offer->domain_attr->mr_mode = modes & ~lost;
        offer->ep_attr->max_msg_size = LARGEST;
        offer->ep_attr->mem_tag_format = (UINT64_C(1) << TAG_BITS) - 1;
        offer->tx_attr->iov_limit = 1;
    }
    return rc;
}

EXPORT uint32_t fi_version(void)
{
    return REAL(fi_version)();
}

EXPORT struct fi_info *fi_dupinfo(const struct fi_info *info)
{
    return REAL(fi_dupinfo)(info);
}

EXPORT void fi_freeinfo(struct fi_info *info)
{
    REAL(fi_freeinfo)(info);
}

EXPORT const char *fi_strerror(int code)
{
    return REAL(fi_strerror)(code);
}
