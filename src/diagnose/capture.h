/* The values that a pattern's {name} stands for. */
#pragma once

#include "diagnose/fields.h"

enum keel_capture_kind {
    CAPTURE_NUMBER,
    CAPTURE_MILLISECONDS,
    CAPTURE_STATUS,
    CAPTURE_SIGNAL,
    CAPTURE_BUS,
    CAPTURE_LIST,
    CAPTURE_STAMP,
    CAPTURE_WORD_END, /* takes no text */
    CAPTURE_ADDRESS,
    CAPTURE_NAME, /* this and the next end at the first place where the rest of the pattern fits */
    CAPTURE_TEXT,
};

struct keel_capture {
    enum keel_capture_kind kind;
    int field; /* an enum keel_number or keel_word, by kind; KEEL_NONE to keep nothing */
};

bool keel_capture_find(const char *name, size_t length, struct keel_capture *capture);

/* How far a value that starts at `at` can reach; NULL if none starts there. */
const char *keel_capture_reach(struct keel_capture capture, const char *at, const char *end);

void keel_capture_store(struct keel_capture capture, const char *at, const char *end,
                        struct keel_fields *fields);
