/* What an agent reads apart from its decisions. The parts:
 *   message     from a rank; one for the store is served
 *   store       as the controller packs it for a newcomer
 *   standings   of four ranks, and then their accounts: the answer to a survey */
#include <stdlib.h>
#include <sys/socket.h>
#include <unistd.h>

#include "agent/store.h"
#include "control.h"
#include "control/bytes.h"
#include "watch/accounts.h"
#include "watch/stall.h"

enum { WORLD = 4 };

static bool take_message(struct keel_store *store, const struct part *part)
{
    static int ends[2];
    struct keel_message message, answer = keel_message_of(KEEL_MSG_STORE, 0);
    if (!ends[1])
        CHECK(socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends) == 0);
    CHECK(send(ends[0], part->text, part->size, 0) == (ssize_t)part->size);
    if (keel_message_receive(ends[1], &message, NULL) != KEEL_OK)
        return false;
    CHECK(message.size < part->size && ((char *)message.payload)[message.size] == '\0');
    bool served =
        message.header.type != KEEL_MSG_STORE || keel_store_serve(store, &message, &answer, NULL) == KEEL_OK;
    free(exact_copy(answer.payload, answer.size));
    keel_message_clear(&message);
    return served;
}

static bool take_store(struct keel_store *store, const struct part *part)
{
    struct keel_blob *blob = keel_blob_of(part->text, part->size);
    int rc = keel_store_unpack(store, blob, NULL);
    keel_blob_drop(blob);
    return rc == KEEL_OK;
}

static void check_packing(struct keel_store *store)
{
    struct keel_blob *first = keel_store_pack(store);
    CHECK(keel_store_unpack(store, first, NULL) == KEEL_OK);
    struct keel_blob *second = keel_store_pack(store);
    CHECK(first->size == second->size && memcmp(first->data, second->data, first->size) == 0);
    keel_blob_drop(first);
    keel_blob_drop(second);
}

static void judge_marks(struct keel_accounts rest)
{
    int *culprits = keel_allocate(rest.count + 1, sizeof *culprits);
    while (rest.count) {
        struct keel_accounts group = keel_accounts_take_group(&rest);
        uint64_t number = keel_lowest_mark(group);
        if (keel_marks_dissent(group, number))
            CHECK((size_t)keel_judge_marks(group, number, culprits).count <= group.count);
    }
    free(culprits);
}

static bool take_standings(const struct part *part)
{
    static const struct keel_limits limits = {{10, 100}, {20, 200}, .has_loop = true};
    struct keel_standing ranks[WORLD];
    struct keel_part parts[WORLD];
    if (part->size < sizeof ranks)
        return false;
    memcpy(ranks, part->text, sizeof ranks);
    size_t size = part->size - sizeof ranks;
    struct keel_accounts accounts = {exact_copy(part->text + sizeof ranks, size),
                                     size / sizeof *accounts.items};
    for (size_t i = 0; i < accounts.count; i++)
        accounts.items[i].rank &= WORLD - 1; /* the survey keeps no others */
    keel_accounts_sort(accounts);
    keel_resolve_waits(ranks, WORLD, accounts, size % 2);
    judge_marks(accounts);
    struct keel_stall stall = keel_find_stall(ranks, WORLD, limits, parts);
    CHECK(stall.kind == KEEL_STALL_NONE || (stall.witness < WORLD && stall.far_end < WORLD));
    for (int rank = 0; rank < WORLD; rank++)
        keel_standing_describe(&ranks[rank], (char[100]){""}, 100);
    free(accounts.items);
    return true;
}

bool fuzz_messages(const struct input *input)
{
    struct keel_store *store = keel_store_create();
    bool taken = input->count > 1;
    CHECK(store);
    for (const struct part *part = input->parts + 1; part < input->parts + input->count; part++)
        taken &= part_is(part, "message") ? take_message(store, part)
                 : part_is(part, "store") ? take_store(store, part)
                                          : part_is(part, "standings") && take_standings(part);
    check_packing(store);
    keel_store_destroy(store);
    return taken;
}
