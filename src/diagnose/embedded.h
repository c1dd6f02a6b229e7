/* The files of rules/, which the build turns into C. */
#pragma once

struct keel_embedded {
    const char *name; /* NULL ends the table */
    const unsigned char *text;
};

extern const struct keel_embedded keel_embedded_rules[];
