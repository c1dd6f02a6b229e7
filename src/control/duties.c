/* What a member has decided to do and to send, queued for the agent. */
#include "control/internal.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

static void enqueue(struct keel_queue *queue, struct keel_duty duty, struct keel_blob *held)
{
    struct keel_entry entry = {duty, keel_blob_share(held)};
    keel_blob_share(duty.packet.blob);
    keel_bytes_append(&queue->bytes, &entry, sizeof entry);
}

void keel_entry_drop(struct keel_entry *entry)
{
    keel_blob_drop(entry->held);
    keel_blob_drop(entry->duty.packet.blob);
    entry->held = entry->duty.packet.blob = NULL;
}

void keel_duty_add(struct keel_cluster *c, struct keel_duty duty, struct keel_blob *held)
{
    if (!c->over)
        enqueue(&c->duties, duty, held);
}

void keel_post(struct keel_cluster *c, const struct keel_seat *to, struct keel_packet packet)
{
    packet.node = keel_self(c)->node;
    packet.from = keel_self(c)->member;
    packet.to = to->member;
    packet.job = c->job;
    packet.term = c->term;
    packet.accepted = keel_stamp_of(c->accepted);
    struct keel_duty duty = {.kind = packet.type == KEEL_PACKET_BAGGAGE ? KEEL_DO_PACK : KEEL_DO_SEND,
                             .packet = packet,
                             .contact = to->contact,
                             .node = to->node};
    if (!c->over)
        enqueue(packet.to == packet.from ? &c->own_packets : &c->duties, duty, NULL);
}

void keel_reply(struct keel_cluster *c, const struct keel_packet *to, struct keel_packet packet)
{
    keel_post(c, &(struct keel_seat){.member = to->from, .node = to->node}, packet);
}

static struct keel_blob *text_blob(const char *format, va_list args)
{
    char text[600];
    vsnprintf(text, sizeof text, format, args);
    return keel_blob_of(text, strlen(text) + 1);
}

void keel_refuse(struct keel_cluster *c, const struct keel_seat *whom, int status, const char *format, ...)
{
    va_list args;
    va_start(args, format);
    struct keel_blob *why = text_blob(format, args);
    va_end(args);
    keel_post(c, whom,
              (struct keel_packet){.type = KEEL_PACKET_REFUSE, .number = (uint64_t)status, .blob = why});
    keel_blob_drop(why);
}

static void finish(struct keel_cluster *c, enum keel_duty_kind kind, int status, struct keel_blob *why)
{
    keel_duty_add(
        c, (struct keel_duty){.kind = kind, .ending.status = status, .text = why ? why->data : NULL}, why);
    c->over = true;
}

void keel_exit(struct keel_cluster *c, int status, const char *format, ...)
{
    va_list args;
    va_start(args, format);
    struct keel_blob *why = text_blob(format, args);
    va_end(args);
    finish(c, KEEL_DO_EXIT, status, why);
    keel_blob_drop(why);
}

void keel_exit_quietly(struct keel_cluster *c, int status)
{
    finish(c, KEEL_DO_EXIT, status, NULL);
}

void keel_rejoin(struct keel_cluster *c)
{
    finish(c, KEEL_DO_REJOIN, 0, NULL);
}

void keel_refuse_double(struct keel_cluster *c, const struct keel_seat *applicant,
                        const struct keel_seat *holder)
{
    keel_refuse(c, applicant, KEEL_EXIT_USAGE, "--node-rank %d is taken, by an agent on %s", applicant->node,
                holder->host);
}

void keel_invite(struct keel_cluster *c, const struct keel_seat *whom)
{
    struct keel_blob *leader = keel_blob_of(&c->leader, sizeof c->leader);
    keel_post(c, whom, (struct keel_packet){.type = KEEL_PACKET_INVITE, .blob = leader});
    keel_blob_drop(leader);
}
