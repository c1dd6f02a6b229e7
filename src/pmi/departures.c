/* Ranks that vanish without finalizing, and ranks that abort.
 *
 * MPI libraries abort when a peer has gone. So an abort goes to the server of place 0, which first asks all
 * places whether a rank has vanished, and if so lets that one be blamed. */
#include "pmi/internal.h"

#include <ctype.h>
#include <stdio.h>
#include <string.h>

#include "base/text.h"

/* A rank that has died is reported by its agent well within this, and a job whose ranks all forget to
 * finalize is over. */
#define TIME_TO_FOLLOW (2 * KEEL_SECOND)

static struct keel_pmi_rank *first_vanished(const struct keel_pmi_server *server)
{
    struct keel_pmi_rank *first = NULL;
    for (struct keel_pmi_rank *state = server->ranks; state < server->ranks + server->size; state++)
        if (state->vanished_ns && (!first || state->vanished_ns < first->vanished_ns))
            first = state;
    return first;
}

/* Its peers may wait for it inside MPI, where no one else can see them. */
static void report_vanished(struct keel_pmi_server *server, struct keel_pmi_rank *state)
{
    int rank = server->first + (int)(state - server->ranks);
    state->vanished_ns = 0;
    if (server->world > 1)
        keel_pmi_report(
            server, KEEL_PMI_GONE,
            json_pack("{s:[i], s:o}", "ranks", rank, "message",
                      json_sprintf("rank %d on %s %s without calling MPI_Finalize", rank,
                                   keel_pmi_host_of(server, rank),
                                   state->exited ? "exited with status 0" : "ended its MPI program")));
}

static void report_abort(struct keel_pmi_server *server, const struct keel_pmi_abort *call)
{
    char message[400];
    snprintf(message, sizeof message, "rank %d on %s called MPI_Abort with code %d", call->rank,
             keel_pmi_host_of(server, call->rank), call->code);
    if (*call->text && strcmp(call->text, "N/A") != 0) /* which is all that Open MPI 4 has to say */
        keel_append(message, sizeof message, ": %s", call->text);
    keel_pmi_report(
        server, (enum keel_pmi_finding)call->finding,
        json_pack("{s:[i], s:s, s:i}", "ranks", call->rank, "message", message, "abort_code", call->code));
}

void keel_pmi_departures_on_tick(struct keel_pmi_server *server)
{
    struct keel_pmi_rank *vanished = first_vanished(server);
    if (vanished && keel_now() - vanished->vanished_ns >= TIME_TO_FOLLOW)
        report_vanished(server, vanished);
    if (server->inquest.due_ns && keel_now() >= server->inquest.due_ns) {
        server->inquest.due_ns = 0;
        report_abort(server, &server->inquest.call);
    }
}

static void on_abort_heard(struct keel_pmi_server *server, void *call, const void *data, size_t size)
{
    (void)size;
    if (!data)
        report_abort(server, call);
    free(call);
}

void keel_pmi_on_abort(struct keel_pmi_server *server, enum keel_pmi_finding kind, int rank, int code,
                       const char *text)
{
    struct keel_pmi_abort *call = keel_allocate(1, sizeof *call);
    *call = (struct keel_pmi_abort){KEEL_PMI_ABORT, kind, rank, code, ""};
    for (size_t i = 0; text[i] && i < sizeof call->text - 1; i++)
        call->text[i] = isprint((unsigned char)text[i]) ? text[i] : ' ';
    keel_pmi_ask(server, 0, call, sizeof *call, TIME_TO_FOLLOW, on_abort_heard, call);
}

/* An answer of one byte means yes. A node that gives none may have gone itself. */
static void on_anyone_vanished(struct keel_pmi_server *server, void *context, const void *data, size_t size)
{
    (void)context;
    struct keel_pmi_inquest *inquest = &server->inquest;
    inquest->has_suspect |= !data || size > 0;
    if (--inquest->unanswered > 0)
        return;
    if (inquest->has_suspect)
        inquest->due_ns = keel_now() + 2 * TIME_TO_FOLLOW;
    else
        report_abort(server, &inquest->call);
}

/* It may have come from another node. */
static bool is_sound_abort(const struct keel_pmi_server *server, const struct keel_pmi_abort *call)
{
    size_t length = 0;
    while (length < sizeof call->text - 1 && isprint((unsigned char)call->text[length]))
        length++;
    return call->text[length] == '\0' && keel_pmi_is_rank(server, call->rank) &&
           (call->finding == KEEL_PMI_GONE || call->finding == KEEL_PMI_ABORTING);
}

void keel_pmi_departures_on_question(struct keel_pmi_server *server, const struct keel_pmi_message *question)
{
    const struct keel_pmi_abort *call = question->data;
    bool is_abort = question->size == sizeof *call && is_sound_abort(server, call);
    keel_pmi_answer(server, question->id, "", !is_abort && first_vanished(server));
    if (!is_abort || server->inquest.call.topic)
        return;
    server->inquest = (struct keel_pmi_inquest){.call = *call, .unanswered = server->places};
    for (int place = 0; place < server->places; place++)
        keel_pmi_ask(server, place, &(int32_t){KEEL_PMI_ANYONE_VANISHED}, sizeof(int32_t), TIME_TO_FOLLOW,
                     on_anyone_vanished, NULL);
}
