/* What waits on different nodes ask and tell each other. */
#pragma once

#include "coll/internal.h"

enum finding { UNKNOWN, ASKED, CALLING, CLOSED, LEAVING };

struct notice {
    enum { QUESTION, ANSWER, MISSED, PING, PONG } kind;
    enum keel_call_kind call; /* that the asker waits in */
    uint32_t stamp;
    int32_t member; /* the group ranks of the asked, and of the asker */
    int32_t asker;
    enum finding finding;
    uint64_t name, called; /* of the asker's group */
    uint64_t serial;       /* of the inquiry */
};
static_assert(sizeof(struct notice) <= KEEL_NOTICE_SIZE, "a notice must fit");
